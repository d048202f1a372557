// Finds which ranks each call waited for, and charges the waiting time to the ranks that caused it.
#include <algorithm>
#include <tuple>

#include "trace/model.hpp"

namespace colligo::cli::trace {
namespace {

using enum Span::Outcome;

void await(Span& span, std::vector<int> ranks, Time until) {
  span.waited_until = std::min(until, span.end);
  span.awaited = std::move(ranks);
}

/// The members of `group` whose traces show that they never reached call `number`. `trimmed` has an entry for each rank
/// whose trace has its latest calls, which says whether its earliest calls are missing.
std::vector<int> absent_from(const Group& group, std::int64_t number, const std::map<int, bool>& trimmed) {
  std::map<int, std::int64_t> reached;
  for (const auto& [other, collective] : group.collectives) {
    for (const Span* span : collective) reached[span->process->rank] = other;
  }
  std::vector<int> absent;
  for (const int rank : group.members) {
    const auto known = trimmed.find(rank);
    const auto last = reached.find(rank);
    if (known != trimmed.end() && (last != reached.end() ? last->second < number : !known->second))
      absent.push_back(rank);
  }
  std::ranges::sort(absent);
  return absent;
}

void find_waits_in(Group& group, const std::map<int, bool>& trimmed) {
  for (auto& [number, collective] : group.collectives) {
    if (collective.size() == group.members.size()) {
      const Span* last = std::ranges::max(collective, {}, &Span::begin);
      for (Span* span : collective) {
        if (span->begin < last->begin) await(*span, {last->process->rank}, last->begin);
      }
    } else if (number == group.collectives.rbegin()->first &&
               std::ranges::count(collective, done, &Span::outcome) == 0) {
      // Blames absent ranks only if no rank finished the call. If one did, all entered it, even if their traces lack
      // it.
      const std::vector<int> absent = absent_from(group, number, trimmed);
      for (Span* span : collective) await(*span, absent, span->end);
    }
  }
}

/// Pairs each send with its recv. Messages between two ranks with one tag arrive in order, so the n-th send matches the
/// n-th recv.
void pair_messages(Job& job) {
  std::map<std::tuple<const Group*, int, int, std::int64_t>, std::pair<std::vector<Span*>, std::vector<Span*>>> routes;
  for (Process& process : job.processes) {
    if (process.trimmed) continue;  // Its first messages are missing, so the rest cannot be numbered.
    for (Span& span : process.spans) {
      if (span.type == Span::Type::collective || span.peer < 0) continue;
      if (span.outcome != done && span.blocking) await(span, {span.peer}, span.end);
      if (span.outcome == failed) continue;
      if (span.type == Span::Type::send) {
        routes[{span.group, process.rank, span.peer, span.number}].first.push_back(&span);
      } else {
        routes[{span.group, span.peer, process.rank, span.number}].second.push_back(&span);
      }
    }
  }
  const auto pair = [](Span& span, const Span& other) {
    span.partner = &other;
    // Counts a wait only for a blocking call that was still running when `other` began. A short send completes without
    // its receiver, and the program need not be waiting for an asynchronous call.
    const bool waited = span.blocking && span.begin < other.begin && other.begin <= span.end;
    await(span, waited ? std::vector{other.process->rank} : std::vector<int>(), other.begin);
  };
  for (const auto& [route, ends] : routes) {
    for (std::size_t n = 0; n < std::min(ends.first.size(), ends.second.size()); ++n) {
      pair(*ends.first[n], *ends.second[n]);
      pair(*ends.second[n], *ends.first[n]);
    }
  }
}

/// Marks a trace as cut short if it ends before a collective that another member finished, which needs all members.
/// This catches files without an end mark, and copies that were made at different times.
void find_lost_calls(Job& job) {
  std::map<const Group*, std::int64_t> finished;
  for (const auto& [key, group] : job.groups) {
    for (const auto& [number, collective] : group.collectives) {
      if (std::ranges::count(collective, done, &Span::outcome) > 0) finished[&group] = number;
    }
  }
  for (Process& process : job.processes) {
    std::map<const Group*, std::int64_t> reached;
    for (const Span& span : process.spans) {
      if (span.type == Span::Type::collective) reached[span.group] = span.number;
    }
    for (const auto& [group, number] : finished) {
      const auto last = reached.find(group);
      process.cut_short |= last != reached.end()
                               ? last->second < number
                               : !process.trimmed && std::ranges::count(group->members, process.rank) > 0;
    }
  }
}

/// The time of the last line of `process`, or `begin` if it has no call.
Time last_known(const Process& process, Time begin) {
  Time last = begin;
  for (const Span& span : process.spans) last = std::max(last, span.outcome == unfinished ? span.begin : span.end);
  return last;
}

/// Charges a rank for the time in which it was awaited, and was not waiting itself.
class WaitAccounting {
 public:
  explicit WaitAccounting(const Job& job) {
    for (const Process& process : job.processes) {
      for (const Span& span : process.spans) {
        const Time until = std::min(span.waited_until, job.known_until.value_or(job.end));
        if (!span.awaited.empty()) waits_[process.rank].push_back({span.begin, until, &span.awaited});
      }
    }
    for (auto& [rank, waits] : waits_) make_disjoint(waits);
    for (const auto& [rank, waits] : waits_) {
      for (const Interval& wait : waits) {
        for (const int other : *wait.awaited) charge(other, wait.from, wait.to);
      }
    }
  }

  std::map<int, Time> totals() {
    std::map<int, Time> totals;
    for (auto& [rank, intervals] : charges_) {
      make_disjoint(intervals);
      for (const Interval& interval : intervals) totals[rank] += interval.to - interval.from;
    }
    return totals;
  }

 private:
  struct Interval {
    Time from, to;
    const std::vector<int>* awaited = nullptr;
  };

  static void make_disjoint(std::vector<Interval>& intervals) {
    std::ranges::sort(intervals, {}, &Interval::from);
    Time covered = 0;
    for (Interval& interval : intervals) {
      interval.from = std::max(interval.from, covered);
      covered = std::max(covered, interval.to);
    }
    std::erase_if(intervals, [](const Interval& interval) { return interval.from >= interval.to; });
  }

  /// Charges `rank` for the time from `from` to `to`, except while `rank` was itself waiting. That time is charged to
  /// the ranks that it waited for.
  void charge(int rank, Time from, Time to) {
    if (const auto known = waits_.find(rank); known != waits_.end()) {
      const std::vector<Interval>& waits = known->second;
      for (auto wait = std::ranges::upper_bound(waits, from, {}, &Interval::to); wait != waits.end() && wait->from < to;
           ++wait) {
        if (from < wait->from) charges_[rank].push_back({from, wait->from});
        from = wait->to;
      }
    }
    if (from < to) charges_[rank].push_back({from, to});
  }

  std::map<int, std::vector<Interval>> waits_;
  std::map<int, std::vector<Interval>> charges_;
};

}  // namespace

void find_waits(Job& job) {
  std::map<int, bool> trimmed;
  find_lost_calls(job);
  for (const Process& process : job.processes) {
    if (process.cut_short) {
      job.known_until = std::min(job.known_until.value_or(job.end), last_known(process, job.begin));
    } else {
      trimmed[process.rank] |= process.trimmed;
    }
  }
  for (auto& [key, group] : job.groups) find_waits_in(group, trimmed);
  pair_messages(job);
}

std::map<int, Time> blame(const Job& job) { return WaitAccounting(job).totals(); }

}  // namespace colligo::cli::trace
