#include "status/status.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <csignal>
#include <fstream>
#include <thread>

#include "status/views.hpp"

namespace colligo::cli {
namespace {

using fault::JobSummary;
using fault::LocalRank;

std::string command_of(int pid) {
  std::string command;
  std::ifstream file(fmt::format("/proc/{}/cmdline", pid));
  for (std::string word; std::getline(file, word, '\0');) command += (command.empty() ? "" : " ") + word;
  return command;
}

ObservedJob observe(const JobSummary& job, bool ask_ranks) {
  ObservedJob observed{job, command_of(job.locals.front().pid)};
  if (ask_ranks) observed.ranks = fault::job_status(job).value_or(fault::JobStatus());
  for (int rank = 0; rank < std::ssize(observed.ranks); ++rank) observed.rank_by_id[observed.ranks[rank].id] = rank;
  return observed;
}

JobSummary find_job(const std::string& wanted) {
  const std::vector<JobSummary> jobs = fault::running_jobs();
  const auto has_pid = [&](const JobSummary& job) {
    return std::ranges::any_of(job.locals, [&](const LocalRank& local) { return std::to_string(local.pid) == wanted; });
  };
  const bool by_pid = std::ranges::any_of(jobs, has_pid);
  std::vector<JobSummary> found;
  std::vector<std::string> names;
  for (const JobSummary& job : jobs) {
    if (by_pid ? !has_pid(job) : !job.name.starts_with(wanted)) continue;
    found.push_back(job);
    names.push_back(job.name);
  }
  if (found.size() == 1) return found.front();
  throw InvalidArgument(
      found.empty() ? fmt::format("no job of yours on this host answers to {:?}; `colligo status` lists them", wanted)
                    : fmt::format("{:?} could be any of the jobs {}", wanted, fmt::join(names, ", ")));
}

void show(const std::vector<ObservedJob>& jobs, const StatusOptions& options) {
  constexpr const char* clear_screen = "\x1b[H\x1b[2J";
  const bool repeats = options.watch && !options.json;
  const bool redraws = repeats && isatty(STDOUT_FILENO) != 0;
  fmt::print("{}{}{}", redraws ? clear_screen : "", options.json ? status_json(jobs) : status_text(jobs),
             repeats && !redraws ? "\n" : "");
  if (std::fflush(stdout) != 0) throw Error("cannot write to the standard output");
}

/// Shows the jobs, and returns true.
bool show_list(const StatusOptions& options) {
  const std::vector<JobSummary> jobs = fault::running_jobs();
  std::vector<ObservedJob> observed;
  observed.reserve(jobs.size());
  for (const JobSummary& job : jobs) observed.push_back(observe(job, jobs.size() == 1 && !options.json));
  show(observed, options);
  return true;
}

/// Shows one job. Returns false once the job has ended; a job that is only suspended has not.
bool show_job(const JobSummary& job, const StatusOptions& options) {
  const ObservedJob observed = observe(job, true);
  if (!observed.ranks.empty() || !job.met) {
    show({observed}, options);
    return job.met;
  }
  show({}, options);
  return std::ranges::any_of(job.locals, [](const LocalRank& local) { return kill(local.pid, 0) == 0; });
}

}  // namespace

int status(const StatusOptions& options) {
  const std::optional<JobSummary> job = options.job.empty() ? std::nullopt : std::optional(find_job(options.job));
  while ((job ? show_job(*job, options) : show_list(options)) && options.watch) {
    std::this_thread::sleep_for(std::chrono::seconds(1));
  }
  return 0;
}

}  // namespace colligo::cli
