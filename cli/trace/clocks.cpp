// Aligns the hosts' clocks. No rank finishes a collective before all have begun it, so each collective gives a lower
// and an upper bound on the offset between two hosts' clocks. A short collective gives tight bounds.
#include <algorithm>
#include <cmath>
#include <limits>
#include <unordered_map>

#include "trace/model.hpp"

namespace colligo::cli::trace {
namespace {

/// The interval in which a set of ranks were all inside one collective: from the last entry to the first exit.
struct Overlap {
  Time last_begin = std::numeric_limits<Time>::min();
  Time first_end = std::numeric_limits<Time>::max();

  void add(const Span& span) {
    last_begin = std::max(last_begin, span.begin);
    first_end = std::min(first_end, span.end);
  }
};

using Overlaps = std::unordered_map<const CollectiveSpans*, Overlap>;

void add_overlaps(const std::vector<Process*>& processes, Overlaps& overlaps) {
  for (const Process* process : processes) {
    for (const Span& span : process->spans) {
      if (span.type != Span::Type::collective || span.outcome != Span::Outcome::done) continue;
      overlaps[&span.group->collectives[span.number]].add(span);
    }
  }
}

/// Between the times `from` and `to`, the clock's offset lay between `least` and `most`.
struct Bounds {
  Time from, to;
  Time least, most;
};

Time middle(Time a, Time b) { return a + (b - a) / 2; }

/// The offset to add to a clock's readings. Clocks drift, so it is interpolated linearly between points called knots.
class Offset {
 public:
  /// Makes one knot from each longest run of consecutive bounds that a single offset satisfies.
  explicit Offset(std::vector<Bounds> all) {
    std::ranges::sort(all, {}, &Bounds::from);
    for (std::size_t next = 0; next < all.size();) {
      Bounds run = all[next];
      while (++next < all.size() && std::max(run.least, all[next].least) <= std::min(run.most, all[next].most)) {
        run = {run.from, all[next].to, std::max(run.least, all[next].least), std::min(run.most, all[next].most)};
      }
      knots_[middle(run.from, run.to)] = middle(run.least, run.most);
    }
  }

  Time at(Time time) const {
    const auto after = knots_.upper_bound(time);
    if (after == knots_.begin()) return after->second;
    const auto before = std::prev(after);
    if (after == knots_.end()) return before->second;
    const double share = static_cast<double>(time - before->first) / static_cast<double>(after->first - before->first);
    return before->second + std::llround(share * static_cast<double>(after->second - before->second));
  }

 private:
  std::map<Time, Time> knots_;
};

std::vector<Bounds> bounds_between(const std::vector<Process*>& processes, const Overlaps& aligned) {
  Overlaps own;
  add_overlaps(processes, own);
  std::vector<Bounds> bounds;
  for (const auto& [collective, here] : own) {
    const auto there = aligned.find(collective);
    if (there == aligned.end()) continue;
    const Time when = middle(here.last_begin, here.first_end);
    bounds.push_back(
        {when, when, there->second.last_begin - here.first_end, there->second.first_end - here.last_begin});
  }
  return bounds;
}

void shift(const std::vector<Process*>& processes, const Offset& offset) {
  for (Process* process : processes) {
    Time latest = 0;
    for (Span& span : process->spans) {
      span.begin = latest = std::max(latest, span.begin + offset.at(span.begin));
      span.end = std::max(span.begin, span.end + offset.at(span.end));
    }
  }
}

void find_extent(Job& job) {
  job.begin = std::numeric_limits<Time>::max();
  for (const Process& process : job.processes) {
    for (const Span& span : process.spans) {
      job.begin = std::min(job.begin, span.begin);
      job.end = std::max(job.end, span.end);
    }
  }
  job.begin = std::min(job.begin, job.end);
  for (Process& process : job.processes) {
    for (Span& span : process.spans) {
      if (span.outcome == Span::Outcome::unfinished) span.end = job.end;
    }
  }
}

}  // namespace

void align(Job& job) {
  std::map<std::pair<int, std::string>, std::vector<Process*>> clocks;
  for (Process& process : job.processes) clocks[{process.clock, process.host}].push_back(&process);

  for (Overlaps aligned; !clocks.empty();) {
    std::vector<Bounds> bounds;
    auto next = std::ranges::find_if(clocks, [&](const auto& clock) {
      return !aligned.empty() && !(bounds = bounds_between(clock.second, aligned)).empty();
    });
    // Uses wall time for the first clock, and for one that shares no collective with those already aligned.
    if (next == clocks.end()) {
      next = clocks.begin();
      const Time wall = next->second.front()->wall_offset;
      bounds = {{0, 0, wall, wall}};
    }
    shift(next->second, Offset(std::move(bounds)));
    if (clocks.size() > 1) add_overlaps(next->second, aligned);
    clocks.erase(next);
  }
  find_extent(job);
}

}  // namespace colligo::cli::trace
