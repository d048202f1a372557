#include <fmt/chrono.h>
#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "format.hpp"
#include "trace/model.hpp"
#include "util/rank_format.hpp"

namespace colligo::cli::trace {
namespace {

using enum Span::Outcome;

constexpr std::size_t max_rows = 10;

std::string section(std::string_view heading, std::vector<std::string> rows) {
  if (rows.empty()) return {};
  if (const std::size_t count = rows.size(); count > max_rows) {
    rows.resize(max_rows);
    rows.push_back(fmt::format("and {} more", count - max_rows));
  }
  return fmt::format("  {}:\n    {}\n", heading, fmt::join(rows, "\n    "));
}

std::string heading(const Job& job) {
  std::set<std::string> hosts;
  std::set<int> present;
  std::vector<int> cut_short;
  bool trimmed = false;
  for (const Process& process : job.processes) {
    hosts.insert(process.host);
    present.insert(process.rank);
    if (process.cut_short) cut_short.push_back(process.rank);
    trimmed = trimmed || process.trimmed;
  }
  const auto counted = [](std::size_t count, const char* noun) {
    return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
  };
  std::string text =
      fmt::format("job {}: {} on {}, for {} from {:%F %T}\n", short_name(job.id), counted(job.size, "rank"),
                  counted(hosts.size(), "host"), duration_text(Duration(job.end - job.begin)),
                  fmt::localtime(static_cast<std::time_t>(job.begin / 1'000'000'000)));
  std::vector<int> missing(job.size);
  std::iota(missing.begin(), missing.end(), 0);
  std::erase_if(missing, [&](int rank) { return present.contains(rank); });
  if (!missing.empty()) text += fmt::format("  the folder has no timeline of {}\n", name_ranks(missing));
  if (trimmed) text += "  the earliest calls are no longer on file\n";
  if (job.known_until) {
    text += fmt::format("  the timeline of {} is cut short, so waits count only for the first {}\n",
                        name_ranks(cut_short), duration_text(Duration(*job.known_until - job.begin)));
  }
  return text;
}

std::vector<std::string> culprits(const Job& job) {
  const std::map<int, Time> totals = blame(job);
  std::vector<std::pair<int, Time>> worst(totals.begin(), totals.end());
  std::ranges::stable_sort(worst, std::greater(), &std::pair<int, Time>::second);
  std::map<int, const Process*> processes;
  for (const Process& process : job.processes) processes[process.rank] = &process;

  std::vector<std::string> rows;
  for (const auto& [rank, time] : worst) {
    std::string& row =
        rows.emplace_back(fmt::format("rank {:<5} {:>11} {:>4.0f}%", rank, duration_text(Duration(time)),
                                      100 * static_cast<double>(time) / static_cast<double>(job.end - job.begin)));
    if (const Process* process = processes[rank]) {
      row += fmt::format("  (host {}, pid {})", printable(process->host), process->pid);
    }
  }
  return rows;
}

/// Describes the last collective of each group, if no rank finished it.
std::vector<std::string> broken_collectives(const Job& job) {
  std::vector<std::string> rows;
  for (const auto& [key, group] : job.groups) {
    if (group.collectives.empty()) continue;
    const auto& [number, collective] = *group.collectives.rbegin();
    if (std::ranges::count(collective, done, &Span::outcome) > 0) continue;
    std::vector<RanksByValue> buckets;
    for (const Span* span : collective) {
      const char* state = span->outcome == failed ? "failed" : span->process->cut_short ? "last seen" : "still";
      add_rank(buckets, fmt::format("{} in {}", state, printable(*span->text)), span->process->rank);
    }
    if (collective.size() < group.members.size() && !collective.front()->awaited.empty()) {
      buckets.push_back({"had not entered the call", collective.front()->awaited});
    }
    std::string& row = rows.emplace_back(fmt::format("group {:?}, call {}", group.name, number));
    for (const RanksByValue& bucket : buckets)
      row += fmt::format("\n      {}: {}", name_ranks(bucket.ranks), bucket.view);
  }
  return rows;
}

std::vector<std::string> pending_messages(const Job& job) {
  std::vector<std::string> rows;
  for (const Process& process : job.processes) {
    for (const Span& span : process.spans) {
      if (span.type == Span::Type::collective || span.outcome != unfinished || process.cut_short) continue;
      rows.push_back(fmt::format("group {:?}, rank {}: {}", span.group->name, process.rank, printable(*span.text)));
    }
  }
  return rows;
}

}  // namespace

std::string summary(const Job& job) {
  return heading(job) + section("made the others wait", culprits(job)) +
         section("collectives that no rank finished", broken_collectives(job)) +
         section("messages still pending", pending_messages(job));
}

}  // namespace colligo::cli::trace
