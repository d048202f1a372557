// Searches the wait-for graph. A call waits for the processes that have not entered it, its *holders*, and each of
// those may wait in other calls. The search ends at the root causes: processes that are silent, gone, or not waiting at
// all. If there are none, the graph has a cycle.
#include "fault/diagnosis.hpp"

#include <algorithm>
#include <deque>

namespace colligo::fault {
namespace {

using namespace std::chrono_literals;

class Search {
 public:
  Search(Id self, const Wait& own, const std::vector<Id>& members, const Survey& survey)
      : survey_(survey), shortest_(std::min<Duration>(own.lasted / 4, 1s)) {
    stall_of(self, own).add(self, own);
    for (const auto& [who, snapshot] : survey.seen) {
      for (const Wait& wait : snapshot.waits) {
        if (who != self || (wait.call != Wait::message && !wait.is_same_call(own))) stall_of(who, wait).add(who, wait);
      }
    }
    find_holders(stalls_.front(), members);
  }

  Diagnosis run() {
    result_.holders = stalls_.front().holders;
    if (!result_.under_way) follow();
    if (result_.causes.empty() && !result_.transfer.empty()) result_.under_way = true;
    if (result_.causes.empty() && !result_.under_way) find_cycle();
    if (result_.causes.empty()) result_.causes = result_.holders;
    return std::move(result_);
  }

 private:
  /// A node of the graph: one stalled call, with the processes that wait in it and those that it waits for.
  struct Stall {
    const Wait* wait;
    std::set<Id> waiters{};
    std::set<Id> holders{};
    Duration lasted{};
    // The search first reached this call from `from`, by way of process `through`. The first call that it found next is
    // `onward`, by way of process `onward_through`.
    const Stall* from = nullptr;
    Id through = 0;
    const Stall* onward = nullptr;
    Id onward_through = 0;

    void add(Id who, const Wait& its) {
      waiters.insert(who);
      for (const Id other : its.missing) {
        if (its.call == Wait::message || !waiters.contains(other)) holders.insert(other);
      }
      if (its.call != Wait::message) holders.erase(who);
      lasted = std::max(lasted, its.lasted);
    }
  };

  Stall& stall_of(Id who, const Wait& wait) {
    Stall* fresh = nullptr;
    Stall*& stall = wait.call == Wait::message ? fresh : collectives_[{wait.group, wait.call}];
    if (stall == nullptr) stall = &stalls_.emplace_back(Stall{&wait});
    stalls_of_[who].push_back(stall);
    return *stall;
  }

  /// Whether `who` is known to have begun, or completed, the collective of `wait`.
  bool has(std::int64_t Progress::*reached, Id who, const Wait& wait) const {
    const auto seen = survey_.seen.find(who);
    return seen != survey_.seen.end() && std::ranges::any_of(seen->second.groups, [&](const Progress& progress) {
             return progress.group == wait.group && progress.*reached >= wait.call;
           });
  }

  /// Sets `own.holders` to the members that have not entered the collective. A member that has entered it and is not
  /// seen waiting has most likely just arrived or finished. It is a holder only if there is no other and no data moves,
  /// since it must then be stuck inside the call.
  void find_holders(Stall& own, const std::vector<Id>& members) {
    const Wait& wait = *own.wait;
    const auto is_slow = [&](Id who) { return survey_.slow.contains(who); };
    if (wait.call < 0) {
      result_.under_way = !own.holders.empty() && (wait.moving || std::ranges::all_of(own.holders, is_slow));
      return;
    }
    std::set<Id> late = own.holders;
    late.insert(members.begin(), members.end());
    std::erase_if(
        late, [&](Id who) { return own.waiters.contains(who) || is_slow(who) || has(&Progress::begun, who, wait); });
    if (!late.empty()) {
      own.holders = std::move(late);
      return;
    }
    // While a group forms, `completed` is 0 from the start.
    std::erase_if(own.holders, [&](Id who) {
      return wait.moving || is_slow(who) || (wait.call > 0 && has(&Progress::completed, who, wait));
    });
    result_.under_way = own.holders.empty();
    if (own.holders.empty()) own.holders.insert(wait.missing.begin(), wait.missing.end());
  }

  /// Whether `stall` waits only for its data, so that its waiters are making progress.
  bool is_under_way(const Stall& stall) const {
    const Wait& wait = *stall.wait;
    if (wait.call == Wait::message && wait.moving) {
      return std::ranges::none_of(stall.holders, [&](Id who) { return survey_.silent.contains(who); });
    }
    return std::ranges::all_of(stall.holders, [&](Id who) { return survey_.slow.contains(who); });
  }

  void follow() {
    for (std::deque<Stall*> next{&stalls_.front()}; !next.empty(); next.pop_front()) {
      Stall& stall = *next.front();
      for (const Id holder : stall.holders) {
        if (survey_.slow.contains(holder)) continue;
        bool waits = false;
        for (Stall* other : stalls_of_[holder]) {
          // Ignore waits below `shortest_`: a process that makes many short calls is often seen waiting, but is not
          // stuck.
          const bool own_call = other == &stall && stall.wait->call != Wait::message;
          if (own_call || other->lasted < shortest_) continue;
          if (is_under_way(*other) && other->wait->missing.empty()) continue;
          waits = true;
          if (is_under_way(*other)) {
            result_.transfer = {{holder, *other->wait, other->wait->missing.front()}};
            continue;
          }
          if (stall.onward == nullptr) std::tie(stall.onward, stall.onward_through) = std::pair(other, holder);
          if (other->from != nullptr || other == &stalls_.front()) continue;
          std::tie(other->from, other->through) = std::pair(&stall, holder);
          next.push_back(other);
        }
        if (!waits) blame(holder, stall);
      }
    }
  }

  void blame(Id who, const Stall& stall) {
    const auto seen = survey_.seen.find(who);
    const bool known = seen != survey_.seen.end();
    const bool asked =
        known || survey_.silent.contains(who) || survey_.gone.contains(who) || survey_.slow.contains(who);
    if (!asked) result_.unasked.insert(who);
    if (known && seen->second.root_cause && !seen->second.root_cause->culprits.empty()) {
      result_.causes.insert(seen->second.root_cause->culprits.begin(), seen->second.root_cause->culprits.end());
      result_.root_cause = seen->second.root_cause->text;
    } else {
      result_.causes.insert(who);
    }
    if (!result_.chain.empty()) return;
    for (const Stall* at = &stall; at->from != nullptr; who = at->through, at = at->from) {
      result_.chain.insert(result_.chain.begin(), {at->through, *at->wait, who});
    }
  }

  /// Follows `onward` until a call repeats. With no root cause, every stalled call leads to another.
  void find_cycle() {
    std::set<const Stall*> passed;
    const Stall* start = &stalls_.front();
    while (start != nullptr && passed.insert(start).second) start = start->onward;
    for (const Stall* at = start; at != nullptr && (at != start || result_.cycle.empty()); at = at->onward) {
      result_.cycle.push_back({at->onward_through, *at->onward->wait, at->onward->onward_through});
      result_.causes.insert(at->onward_through);
    }
  }

  const Survey& survey_;
  Duration shortest_;
  std::deque<Stall> stalls_;
  std::map<std::pair<std::uint64_t, std::int64_t>, Stall*> collectives_;
  std::map<Id, std::vector<Stall*>> stalls_of_;
  Diagnosis result_;
};

}  // namespace

Diagnosis diagnose(Id self, const Wait& own, const std::vector<Id>& members, const Survey& survey) {
  return Search(self, own, members, survey).run();
}

}  // namespace colligo::fault
