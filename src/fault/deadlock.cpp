// Reduces the wait-for graph. It first assumes that every process is *stuck*, and then marks as free those whose wait a
// free process can end, until nothing changes. A collective is endless if any member that has not begun it is stuck. A
// message is endless if all the processes that could end it are stuck, and no packet is in flight.
#include "fault/deadlock.hpp"

#include <algorithm>
#include <deque>

namespace colligo::fault {
namespace {

using namespace std::chrono_literals;

/// If the timeouts on a cycle differ and the shortest expires within this time, no deadlock is reported: that call is
/// left to time out.
constexpr Duration near_timeout = 10s;

bool is_collective(const Wait& wait) { return wait.call >= 0 || wait.call == Wait::shrink; }

class GraphReduction {
 public:
  GraphReduction(const SuspectCall& suspect, const std::map<Id, Activity>& seen, Activity::State least)
      : suspect_(suspect), seen_(seen), describing_(least == Activity::State::waiting) {
    for (const auto& [who, activity] : seen) {
      if (activity.state < least) free_.insert(who);
      for (const Position& position : activity.groups) begun_[{who, position.group}] = position.begun;
      for (const Traffic& traffic : activity.traffic) traffic_[{who, traffic.peer, traffic.channel}] = traffic;
      for (const Stall& stall : activity.stalls) {
        if (is_collective(stall.wait)) collectives_[{stall.wait.group, stall.wait.call}].waiters.insert(who);
      }
    }
    find_late_members();
    while (free_more()) continue;
  }

  DeadlockSearch run() {
    if (suspect_.call < 0 && !seen_.contains(suspect_.self)) return {.unasked = {suspect_.self}};
    explore();
    if (!result_.unasked.empty()) return std::move(result_);

    const std::set<Id> on_cycles = leading_back();
    // If these calls also wait for another deadlock, its error may yet free them.
    if (on_cycles.empty() || (!describing_ && on_cycles.size() < reached_.size())) return {};
    Deadlock deadlock{{on_cycles.begin(), on_cycles.end()}, shortest_cycle()};
    if (!describing_ && !choose_groups(deadlock)) return {};
    result_.lasted =
        std::ranges::min(deadlock.cycle, {}, [](const Step& step) { return step.where.lasted; }).where.lasted;
    result_.deadlock = std::move(deadlock);
    return std::move(result_);
  }

 private:
  struct Collective {
    std::set<Id> waiters{};
    std::set<Id> late{};  // Includes members that have not been asked.
  };

  /// The search first reached a process from `from`, which waits for it in `stall`. That is null for the suspect call.
  struct Edge {
    Id from;
    const Stall* stall;
  };

  bool is_suspect(Id who, const Wait& wait) const {
    return wait.group == suspect_.group && wait.call == suspect_.call && (wait.call >= 0 || who == suspect_.self);
  }

  /// Across hosts a waiter lists only its direct peers, so the late members are collected from all waiters.
  void find_late_members() {
    const auto add = [&](std::uint64_t group, std::int64_t call, const auto& members) {
      Collective& collective = collectives_[{group, call}];
      for (const Id who : members) {
        // A process without the group has left it or seen it fail, which ends the call; or it has yet to create it.
        const auto begun = begun_.find({who, group});
        const bool late = begun != begun_.end() ? begun->second < call : call == 0 || !seen_.contains(who);
        if ((late || call == Wait::shrink) && !collective.waiters.contains(who)) collective.late.insert(who);
      }
    };
    if (suspect_.call >= 0) add(suspect_.group, suspect_.call, suspect_.late);
    for (const auto& [who, activity] : seen_) {
      for (const Stall& stall : activity.stalls) {
        if (is_collective(stall.wait) && !is_suspect(who, stall.wait))
          add(stall.wait.group, stall.wait.call, stall.wait.missing);
      }
    }
  }

  bool is_in_flight(Id one, Id other, std::uint64_t channel) const {
    const auto count = [&](Id at, Id peer) {
      const auto found = traffic_.find({at, peer, channel});
      return found == traffic_.end() ? Traffic() : found->second;
    };
    return count(one, other).sent != count(other, one).received || count(other, one).sent != count(one, other).received;
  }

  std::vector<Id> stuck_members(std::uint64_t group, std::int64_t call) const {
    std::vector<Id> stuck;
    std::ranges::copy_if(collectives_.at({group, call}).late, std::back_inserter(stuck),
                         [&](Id who) { return !free_.contains(who); });
    return stuck;
  }

  /// The stuck processes that make `stall` endless. Empty if it can end.
  std::vector<Id> holders(Id who, const Stall& stall) const {
    const Wait& wait = stall.wait;
    if (describing_ && !stall.attended) return {};
    if (is_collective(wait)) return stuck_members(wait.group, wait.call);
    const auto can_end_it = [&](Id peer) {
      if (!seen_.contains(peer)) return false;
      if (free_.contains(peer) || wait.call == Wait::callback) return free_.contains(peer);
      return !begun_.contains({peer, wait.group}) || is_in_flight(who, peer, stall.channel);
    };
    return wait.moving || std::ranges::any_of(wait.missing, can_end_it) ? std::vector<Id>() : wait.missing;
  }

  bool free_more() {
    const std::size_t before = free_.size();
    for (const auto& entry : seen_) {
      if (free_.contains(entry.first)) continue;
      const std::vector<Stall>& stalls = entry.second.stalls;
      const auto endless =
          std::ranges::count_if(stalls, [&](const Stall& stall) { return !holders(entry.first, stall).empty(); });
      if (endless == 0 || (!describing_ && endless < std::ssize(stalls))) free_.insert(entry.first);
    }
    return free_.size() > before;
  }

  /// Visits the stuck processes that the suspect call waits for, breadth first.
  void explore() {
    const auto reach = [&](const std::vector<Id>& processes, Edge edge) {
      for (const Id who : processes) {
        if (edge.stall != nullptr) awaited_by_[who].push_back(edge.from);
        if (reached_.emplace(who, edge).second) (seen_.contains(who) ? order_ : result_.unasked).push_back(who);
      }
    };
    if (suspect_.call >= 0) {
      reach(stuck_members(suspect_.group, suspect_.call), {});
    } else if (!free_.contains(suspect_.self)) {
      for (const Stall& stall : seen_.at(suspect_.self).stalls) {
        if (is_suspect(suspect_.self, stall.wait)) reach(holders(suspect_.self, stall), {});
      }
    }
    for (std::size_t next = 0; next < order_.size(); ++next) {  // NOLINT(modernize-loop-convert): the list grows
      const Id who = order_[next];
      for (const Stall& stall : seen_.at(who).stalls) reach(holders(who, stall), {who, &stall});
    }
  }

  /// The endless stall of `who` that is the suspect call and waits for `holder`, or null.
  const Stall* suspect_stall(Id who, std::optional<Id> holder = {}) const {
    for (const Stall& stall : seen_.at(who).stalls) {
      if (!is_suspect(who, stall.wait)) continue;
      const std::vector<Id> all = holders(who, stall);
      if (holder ? std::ranges::count(all, *holder) > 0 : !all.empty()) return &stall;
    }
    return nullptr;
  }

  /// The processes reached that wait in the suspect call, directly or through others.
  std::set<Id> leading_back() {
    std::set<Id> found;
    std::deque<Id> next;
    std::ranges::copy_if(order_, std::back_inserter(next), [&](Id who) { return suspect_stall(who) != nullptr; });
    for (; !next.empty(); next.pop_front()) {
      if (found.insert(next.front()).second) std::ranges::copy(awaited_by_[next.front()], std::back_inserter(next));
    }
    return found;
  }

  /// Returns the shortest cycle through the suspect call. That call is its last step.
  std::vector<Step> shortest_cycle() const {
    const Id last = *std::ranges::find_if(order_, [&](Id who) { return suspect_stall(who) != nullptr; });
    std::vector<Step> steps;
    Id first = last;
    for (Edge edge = reached_.at(first); edge.stall != nullptr; first = edge.from, edge = reached_.at(first)) {
      steps.insert(steps.begin(), {edge.from, edge.stall->wait, first});
    }
    steps.push_back({last, suspect_stall(last, first)->wait, first});
    return steps;
  }

  /// Chooses the groups of the calls with the shortest timeout. If they are certain to fail first, failing them now
  /// changes only the time of the error. Any other call may still succeed, if its peer handles that error. Returns
  /// whether the suspect call is to fail now.
  bool choose_groups(Deadlock& deadlock) const {
    std::multimap<Duration, std::pair<Id, const Stall*>> by_timeout;
    for (const Id who : deadlock.processes) {
      for (const Stall& stall : seen_.at(who).stalls) {
        if (stall.wait.call != Wait::callback) by_timeout.emplace(stall.timeout, std::pair(who, &stall));
      }
    }
    if (by_timeout.empty()) return true;
    // A recv that a lost rank might have ended fails alone, and blames that rank. Its error then reaches the others.
    const auto lost_sender = [](const auto& entry) { return entry.second.second->lost_sender; };
    if (std::ranges::any_of(by_timeout, lost_sender)) {
      return std::ranges::any_of(by_timeout, [&](const auto& entry) {
        return lost_sender(entry) && is_suspect(entry.second.first, entry.second.second->wait);
      });
    }

    const auto longer = by_timeout.upper_bound(by_timeout.begin()->first);
    std::set<std::uint64_t> groups;
    bool has_suspect = false;
    for (auto entry = by_timeout.begin(); entry != longer; ++entry) {
      const auto [who, stall] = entry->second;
      if (longer != by_timeout.end() && stall->time_left <= near_timeout) return false;
      const auto expires_sooner = [left = stall->time_left](const auto& other) {
        return other.second.second->time_left < left;
      };
      if (std::any_of(longer, by_timeout.end(), expires_sooner)) return false;
      groups.insert(stall->wait.group);
      has_suspect = has_suspect || is_suspect(who, stall->wait);
    }
    deadlock.groups.assign(groups.begin(), groups.end());
    return has_suspect;
  }

  const SuspectCall& suspect_;
  const std::map<Id, Activity>& seen_;
  bool describing_;
  std::map<std::pair<Id, std::uint64_t>, std::int64_t> begun_;
  std::map<std::tuple<Id, Id, std::uint64_t>, Traffic> traffic_;
  std::map<std::pair<std::uint64_t, std::int64_t>, Collective> collectives_;
  std::set<Id> free_;

  std::map<Id, Edge> reached_;
  std::vector<Id> order_;  // Those of `reached_` that have been asked, nearest first.
  std::map<Id, std::vector<Id>> awaited_by_;
  DeadlockSearch result_;
};

}  // namespace

DeadlockSearch find_deadlock(const SuspectCall& suspect, const std::map<Id, Activity>& seen, Activity::State least) {
  return GraphReduction(suspect, seen, least).run();
}

}  // namespace colligo::fault
