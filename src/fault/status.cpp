#include "fault/status.hpp"

#include <algorithm>
#include <fstream>
#include <set>
#include <thread>

#include "fault/diagnosis.hpp"
#include "fault/peer_table.hpp"
#include "fault/rpc_request.hpp"
#include "util/serialize.hpp"

namespace colligo::fault {
namespace {

using namespace std::chrono_literals;
using Topic = RpcRequest::Topic;

constexpr Duration longest_silence = 1s;
constexpr std::size_t max_diagnoses = 64;

/// Sends `topic` to the RPC servers named in `servers`, and returns the answers that arrive within `longest_silence`.
std::vector<std::string> ask(const std::vector<std::string>& servers, Topic topic) {
  control::RpcFanout fanout({[&](int index) { return servers[index]; }}, pack(RpcRequest{topic}));
  for (int index = 0; index < std::ssize(servers); ++index) fanout.ask(index);
  std::vector<std::string> answers;
  while (!fanout.silences().empty()) {
    for (control::RpcFanout::Answer& answer : fanout.advance(10ms)) answers.push_back(std::move(answer.bytes));
    for (const auto& [index, silence] : fanout.silences()) {
      if (silence >= longest_silence) fanout.forget(index);
    }
  }
  return answers;
}

std::vector<std::string> control_sockets_of_this_user() {
  const std::string mark = " @" + rpc_server_name("");
  std::set<std::string> names;
  std::ifstream table("/proc/net/unix");
  for (std::string line; std::getline(table, line);) {
    if (const std::size_t at = line.find(mark); at != std::string::npos) names.insert(line.substr(at + 2));
  }
  return {names.begin(), names.end()};
}

JobStatus mark_stragglers(JobStatus ranks) {
  Survey survey;
  for (const RankStatus& rank : ranks) {
    if (rank.state == RankStatus::State::running) survey.seen.emplace(rank.id, rank.snapshot);
  }
  std::vector<Wait> explained;
  std::set<Id> causes;
  for (const RankStatus& rank : ranks) {
    for (const Wait& wait : rank.snapshot.waits) {
      const auto is_same = [&](const Wait& other) { return other.is_same_call(wait); };
      if (explained.size() == max_diagnoses || std::ranges::any_of(explained, is_same)) continue;
      explained.push_back(wait);

      std::vector<Id> members;
      for (const auto& [who, snapshot] : survey.seen) {
        const bool member = std::ranges::count(snapshot.groups, wait.group, &Progress::group) > 0;
        if (member && wait.call >= 0) members.push_back(who);
      }
      Diagnosis diagnosis = diagnose(rank.id, wait, members, survey);
      if (!diagnosis.under_way) causes.merge(diagnosis.causes);
    }
  }
  for (RankStatus& rank : ranks) rank.straggler = causes.contains(rank.id);
  return ranks;
}

}  // namespace

std::vector<JobSummary> running_jobs() {
  std::vector<JobSummary> jobs;
  for (const std::string& answer : ask(control_sockets_of_this_user(), Topic::job)) {
    const auto part = unpack<JobSummary>(answer);
    if (!part || part->locals.empty()) continue;
    const auto job = std::ranges::find(jobs, part->name, &JobSummary::name);
    job == jobs.end() ? jobs.push_back(*part) : job->locals.push_back(part->locals.front());
  }
  for (JobSummary& job : jobs) std::ranges::sort(job.locals, {}, &LocalRank::rank);
  std::ranges::sort(jobs, {}, [](const JobSummary& job) { return job.locals.front().pid; });
  return jobs;
}

std::optional<JobStatus> job_status(const JobSummary& job) {
  for (const LocalRank& local : job.locals) {
    // An RPC server never blocks. Each request advances its `StatusCollector`, so ask until the result is complete.
    for (; job.met; std::this_thread::sleep_for(1ms)) {
      const std::vector<std::string> answers = ask({local.rpc_server}, Topic::status);
      const auto answer = answers.empty() ? std::nullopt : unpack<std::optional<JobStatus>>(answers.front());
      if (!answer) break;
      if (*answer) return mark_stragglers(**answer);
    }
  }
  return std::nullopt;
}

}  // namespace colligo::fault
