#include <fmt/format.h>

#include "json.hpp"
#include "status/views.hpp"
#include "util/deadline.hpp"

namespace colligo::cli {
namespace {

template <class Items, class Write>
std::string array_of(const Items& items, Write write) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + write(item);
  return '[' + text + ']';
}

const char* name(fault::RankStatus::State state) {
  using enum fault::RankStatus::State;
  return state == running   ? "running"
         : state == silent  ? "silent"
         : state == cut_off ? "cut_off"
         : state == died    ? "died"
                            : "left";
}

std::string group_json(const fault::Progress& group) {
  return fmt::format(R"({{"name": {}, "begun": {}, "completed": {}, "in_call": {}, "failed": {}, "last": {}}})",
                     json_string(group.name), group.begun, group.completed, group.in_call, group.failed,
                     json_string(group.last));
}

std::string rank_json(const ObservedJob& job, const fault::RankStatus& rank) {
  const auto wait_json = [&](const fault::Wait& wait) {
    return fmt::format(R"({{"group": {}, "in": {}, "seconds": {:.3f}, "for": [{}]}})", json_string(wait.name),
                       json_string(wait.subject), seconds(wait.lasted), fmt::join(job.awaited(wait), ", "));
  };
  return fmt::format(
      R"({{"rank": {}, "host": {}, "pid": {}, "state": "{}", "straggler": {}, "groups": {}, "waits": {}}})",
      &rank - job.ranks.data(), json_string(rank.host), rank.pid, name(rank.state), rank.straggler,
      array_of(rank.snapshot.groups, group_json), array_of(rank.snapshot.waits, wait_json));
}

std::string job_json(const ObservedJob& job) {
  const auto local_json = [](const fault::LocalRank& local) {
    return fmt::format(R"({{"rank": {}, "pid": {}}})", local.rank, local.pid);
  };
  const std::string ranks = array_of(job.ranks, [&](const auto& rank) { return rank_json(job, rank); });
  return fmt::format(R"({{"job": {}, "size": {}, "in_init": {}, "command": {}, "here": {}{}}})",
                     json_string(job.summary.name), job.summary.size, !job.summary.met, json_string(job.command),
                     array_of(job.summary.locals, local_json), job.ranks.empty() ? "" : R"(, "ranks": )" + ranks);
}

}  // namespace

std::string status_json(const std::vector<ObservedJob>& jobs) {
  return fmt::format("{{\"version\": 1, \"jobs\": {}}}\n", array_of(jobs, job_json));
}

}  // namespace colligo::cli
