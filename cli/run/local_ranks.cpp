#include "run/local_ranks.hpp"

#include <fmt/core.h>
#include <sys/wait.h>

#include <algorithm>

#include "bootstrap/entries.hpp"
#include "bootstrap/exit_watch.hpp"
#include "bootstrap/secondary_failure.hpp"
#include "comm/rendezvous.hpp"
#include "run/processes.hpp"
#include "util/cpu_quota.hpp"
#include "util/settings.hpp"

namespace colligo::cli {
namespace {

// How long processes that the ranks leave running, such as a `tee`, get to exit before they are killed.
constexpr std::chrono::seconds leftover_grace(1);

// A rank may need several connections to each rank on another host, and the usual soft `ulimit -n` is 1,024. Smaller
// jobs keep the user's limit, which protects programs that use `select`.
constexpr int max_ranks_for_soft_limit = 256;

/// The environment that this host's ranks share. The variables' names are torchrun's.
Environment common_environment(const Job& job, const NodeAssignment& assignment) {
  Environment environment = job.environment;
  environment.insert({{settings::store, assignment.store->address()},
                      {settings::token, assignment.token},
                      {"WORLD_SIZE", std::to_string(assignment.size)},
                      {"LOCAL_WORLD_SIZE", std::to_string(job.ranks)},
                      {"ROLE_WORLD_SIZE", std::to_string(assignment.size)},
                      {"ROLE_NAME", "default"},
                      {"GROUP_RANK", std::to_string(assignment.node)},
                      {"GROUP_WORLD_SIZE", std::to_string(assignment.nodes)},
                      {"MASTER_ADDR", assignment.master_address},
                      {"MASTER_PORT", std::to_string(assignment.master_port)},
                      {"TORCHELASTIC_RUN_ID", assignment.run_id},
                      {"TORCHELASTIC_MAX_RESTARTS", std::to_string(job.max_restarts)},
                      {"TORCHELASTIC_USE_AGENT_STORE", "False"}});
  if (job.on_failure != OnFailure::stop) {
    environment.emplace(settings::on_failure, job.on_failure == OnFailure::restart ? "restart" : "continue");
  }
  environment.merge(own_environment());
  environment.erase("TORCHELASTIC_ERROR_FILE");  // Set by an outer torchrun, and meant for one process.
  environment.emplace("PYTHONUNBUFFERED", "1");  // Otherwise a killed rank loses its buffered output.
  return environment;
}

void signal_family(pid_t pid, int number) {
  kill(-pid, number);
  if (getpgid(pid) != pid) kill(pid, number);  // The rank has moved to another process group.
}

}  // namespace

Descriptor reserve_port(const control::Endpoint& where) {
  Descriptor port = where.bind();
  if (!port) throw_errno("reserve a port");
  return port;
}

LocalRanks::LocalRanks(const Job& job, const NodeAssignment& assignment, const Spawner& spawner, IoForwarder& forwarder)
    : job_(job),
      assignment_(assignment),
      spawner_(spawner),
      forwarder_(forwarder),
      common_(common_environment(job, assignment)) {
  const std::vector<Cpus> cores = physical_cores(allowed_cpus());
  std::vector<Cpus> shares = job.cpus.empty() && job.bind ? share_out(cores, job.ranks) : job.cpus;
  shares.resize(job.ranks);
  if (!job.cpus.empty()) require_usable(shares);
  std::size_t max_threads = cpu_quota().cpus / job.ranks;
  // PBS sets OMP_NUM_THREADS and NCPUS for every job, by default to all the cores of its chunk. So that is only a
  // limit.
  const auto from_pbs = settings::read("PBS_JOBID") ? settings::read("NCPUS") : std::nullopt;
  if (from_pbs && from_pbs == settings::read("OMP_NUM_THREADS") && job.ranks > 1) {
    max_threads = std::min(max_threads, bootstrap::parse_integer<std::size_t>(*from_pbs).value_or(max_threads));
    common_.erase("OMP_NUM_THREADS");
  }
  for (const Cpus& share : shares) {
    const std::size_t threads = job.cpus.empty() ? cores.size() / job.ranks : physical_cores(share).size();
    processes_.push_back({share, std::max<std::size_t>(std::min(threads, max_threads), 1)});
  }
  start(assignment.first_rank, job.ranks);
}

void LocalRanks::start(int first_rank, int count) {
  Descriptor output;
  Descriptor errors;
  const std::vector<pid_t> pids = spawner_.start(count, [&](int index) {
    const int rank = first_rank + index;
    const Program& program = *std::prev(std::ranges::upper_bound(job_.programs, rank, {}, &Program::first_rank));
    Environment environment = program.environment;
    environment.insert(common_.begin(), common_.end());
    environment["RANK"] = environment["ROLE_RANK"] = std::to_string(rank);
    environment["LOCAL_RANK"] = std::to_string(rank - assignment_.first_rank);
    environment[bootstrap::restart_count] = std::to_string(process(rank).restarts);
    if (job_.ranks > 1) environment.emplace("OMP_NUM_THREADS", std::to_string(process(rank).threads));
    const std::string tag = job_.tag ? fmt::format("[{}] ", rank) : "";
    output = forwarder_.open(STDOUT_FILENO, tag);
    errors = forwarder_.open(STDERR_FILENO, tag);
    return Spawner::Child{program.command,
                          std::move(environment),
                          {rank == 0 ? STDIN_FILENO : -1, output.get(), errors.get()},
                          process(rank).cpus,
                          assignment_.nodes > 1 && assignment_.size > max_ranks_for_soft_limit};
  });
  for (int rank = first_rank; const pid_t pid : pids) {
    process(rank).pid = pid;
    running_.insert(ranks_[pid] = rank++);
  }
}

std::vector<RankExit> LocalRanks::collect(pid_t earliest) {
  std::vector<RankExit> exits = std::exchange(unstarted_, {});
  const auto reap = [&](pid_t which) {
    int status = 0;
    const pid_t pid = waitpid(which, &status, WNOHANG);
    if (const auto rank = ranks_.extract(pid)) {
      exits.push_back(
          {rank.mapped(), pid, status, bootstrap::is_secondary_failure(*assignment_.store, assignment_.node, pid)});
    }
    return pid > 0;
  };
  if (earliest > 0) reap(earliest);
  while (reap(-1)) {
  }
  for (const RankExit& rank_exit : exits) {
    running_.erase(rank_exit.rank);
    if (rank_exit.status == 0 && !has_joined(rank_exit.rank)) joins_ = false;
    // Tells the ranks that wait in init, unless this one will be replaced or its failure ends the job anyway.
    const bool lost = job_.on_failure != OnFailure::stop && process(rank_exit.rank).restarts >= job_.max_restarts;
    if (rank_exit.status == 0 || lost) {
      bootstrap::announce_exit(*assignment_.store, rank_exit.rank, describe_end(rank_exit.status),
                               rank_exit.secondary_failure);
    }
  }
  return exits;
}

void LocalRanks::signal(int number) {
  if (number == SIGTSTP || number == SIGCONT) suspended_ = number == SIGTSTP;
  for (const auto& [pid, rank] : ranks_) signal_family(pid, number);
}

bool LocalRanks::replace(int rank, int count) {
  // Kills the old process group first. If only a wrapper died, its program may still run, as a duplicate of this rank.
  if (const pid_t former = std::exchange(process(rank).pid, 0); former != 0) kill(-former, SIGKILL);
  process(rank).restarts = count;
  process(rank).joined = false;
  try {
    start(rank, 1);
  } catch (const Error& error) {
    forwarder_.say(error.what());
    running_.insert(rank);
    unstarted_.push_back({rank, 0, W_EXITCODE(status_for(error), 0)});
    kill(getpid(), SIGCHLD);
  }
  return true;
}

bool LocalRanks::has_joined(int rank) {
  RankProcess& own = process(rank);
  return own.joined = own.joined || bootstrap::has_joined(*assignment_.store, rank, own.restarts);
}

std::set<int> LocalRanks::waiting(bool broken) {
  std::set<int> ranks;
  for (const int rank : running_) {
    if (joins_ && !has_joined(rank)) ranks.insert(rank);
  }
  try {
    for (const comm::PeerRecord& record :
         broken ? comm::waiting(*assignment_.store) : std::vector<comm::PeerRecord>()) {
      if (record.size == assignment_.size && !record.survivor) ranks.insert(record.rank);
    }
  } catch (const Error&) {
    // Ignored: the store is unreachable for now, and the next check tries again.
  }
  return ranks;
}

bool LocalRanks::stalled(bool broken) {
  const std::set<int> waiters = waiting(broken);
  const auto idle = [&](const auto& entry) { return waiters.contains(entry.second) || is_frozen(entry.first); };
  return !suspended_ && std::ranges::all_of(ranks_, idle);
}

void LocalRanks::kill_stalled(bool broken) {
  const std::set<int> waiters = waiting(broken);
  for (const auto& [pid, rank] : ranks_) {
    if (is_frozen(pid)) {
      forwarder_.say(fmt::format("killing rank {}: it is stopped, and no other rank is at work", rank));
    } else if (broken && waiters.contains(rank)) {
      forwarder_.say(fmt::format("killing rank {}: it waits for a job that can no longer be whole", rank));
    } else {
      continue;
    }
    signal_family(pid, SIGKILL);
  }
}

void LocalRanks::dismiss(int /*status*/) { end_children(leftover_grace); }

}  // namespace colligo::cli
