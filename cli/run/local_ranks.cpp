#include "run/local_ranks.hpp"

#include <fmt/core.h>
#include <sys/wait.h>

#include <algorithm>

#include "bootstrap/secondary_failure.hpp"
#include "comm/rendezvous.hpp"
#include "run/processes.hpp"
#include "util/settings.hpp"

namespace colligo::cli {
namespace {

constexpr std::chrono::seconds afterlife(1);  // For what the ranks leave running, such as a `tee`, to end by itself.

/// What this host's ranks have in common. The names are torchrun's.
Environment common_environment(const Job& job, const Post& post) {
  Environment environment = job.environment;
  environment.insert({{settings::store, post.store->address()},
                      {settings::token, post.token},
                      {"WORLD_SIZE", std::to_string(post.size)},
                      {"LOCAL_WORLD_SIZE", std::to_string(job.ranks)},
                      {"ROLE_WORLD_SIZE", std::to_string(post.size)},
                      {"ROLE_NAME", "default"},
                      {"GROUP_RANK", std::to_string(post.node)},
                      {"GROUP_WORLD_SIZE", std::to_string(post.nodes)},
                      {"MASTER_ADDR", post.master_address},
                      {"MASTER_PORT", std::to_string(post.master_port)},
                      {"TORCHELASTIC_RUN_ID", post.run_id},
                      {"TORCHELASTIC_MAX_RESTARTS", std::to_string(job.max_restarts)},
                      {"TORCHELASTIC_USE_AGENT_STORE", "False"}});
  if (job.on_failure != OnFailure::stop) {
    environment.emplace(settings::on_failure, job.on_failure == OnFailure::restart ? "restart" : "continue");
  }
  environment.merge(own_environment());
  environment.erase("TORCHELASTIC_ERROR_FILE");  // An outer torchrun's, and meant for one process.
  environment.emplace("PYTHONUNBUFFERED", "1");  // Or a rank that is ended takes its last words with it.
  return environment;
}

void signal_family(pid_t pid, int number) {
  kill(-pid, number);
  if (getpgid(pid) != pid) kill(pid, number);  // It has moved to another group.
}

}  // namespace

Descriptor reserve_port(const rendezvous::Endpoint& where) {
  Descriptor port = where.bind();
  if (!port) throw_errno("reserve a port");
  return port;
}

Crew::Crew(const Job& job, const Post& post, const Spawner& spawner, Relay& relay)
    : job_(job), post_(post), spawner_(spawner), relay_(relay), common_(common_environment(job, post)) {
  const std::vector<Cpus> cores = physical_cores(allowed_cpus());
  std::vector<Cpus> shares = job.cpus.empty() && job.bind ? share_out(cores, job.ranks) : job.cpus;
  shares.resize(job.ranks);
  if (!job.cpus.empty()) require_usable(shares);
  for (const Cpus& share : shares) {
    const std::size_t threads = job.cpus.empty() ? cores.size() / job.ranks : physical_cores(share).size();
    seats_.push_back({share, std::max<std::size_t>(threads, 1)});
  }
  start(post.first_rank, job.ranks);
}

void Crew::start(int first_rank, int count) {
  Descriptor output;
  Descriptor errors;
  const std::vector<pid_t> pids = spawner_.start(count, [&](int index) {
    const int rank = first_rank + index;
    Environment environment = common_;
    environment["RANK"] = environment["ROLE_RANK"] = std::to_string(rank);
    environment["LOCAL_RANK"] = std::to_string(rank - post_.first_rank);
    environment[rendezvous::restart_count] = std::to_string(seat(rank).restarts);
    if (job_.ranks > 1) environment.emplace("OMP_NUM_THREADS", std::to_string(seat(rank).threads));
    const std::string tag = job_.tag ? fmt::format("[{}] ", rank) : "";
    output = relay_.open(STDOUT_FILENO, tag);
    errors = relay_.open(STDERR_FILENO, tag);
    return Spawner::Child{job_.command,
                          std::move(environment),
                          {rank == 0 ? STDIN_FILENO : -1, output.get(), errors.get()},
                          seat(rank).cpus};
  });
  for (int rank = first_rank; const pid_t pid : pids) {
    seat(rank).pid = pid;
    running_.insert(ranks_[pid] = rank++);
  }
}

std::vector<Ending> Crew::collect(pid_t earliest) {
  std::vector<Ending> endings = std::exchange(unstarted_, {});
  const auto reap = [&](pid_t which) {
    int status = 0;
    const pid_t pid = waitpid(which, &status, WNOHANG);
    if (const auto rank = ranks_.extract(pid)) {
      const bool matters = status != 0 || job_.on_failure != OnFailure::stop;
      endings.push_back(
          {rank.mapped(), pid, status, matters && rendezvous::is_bystander(*post_.store, post_.node, pid)});
    }
    return pid > 0;
  };
  if (earliest > 0) reap(earliest);
  while (reap(-1)) {
  }
  for (const Ending& ending : endings) {
    running_.erase(ending.rank);
    if (ending.status == 0 && !has_joined(ending.rank)) joins_ = false;
  }
  return endings;
}

void Crew::signal(int number) {
  if (number == SIGTSTP || number == SIGCONT) suspended_ = number == SIGTSTP;
  for (const auto& [pid, rank] : ranks_) signal_family(pid, number);
}

bool Crew::replace(int rank, int count) {
  // If a wrapper was killed, the program that it ran may live on, and there would be two of this rank.
  if (const pid_t former = std::exchange(seat(rank).pid, 0); former != 0) kill(-former, SIGKILL);
  seat(rank).restarts = count;
  seat(rank).joined = false;
  try {
    start(rank, 1);
  } catch (const Error& error) {
    relay_.say(error.what());
    running_.insert(rank);
    unstarted_.push_back({rank, 0, W_EXITCODE(status_for(error), 0)});
    kill(getpid(), SIGCHLD);
  }
  return true;
}

bool Crew::has_joined(int rank) {
  Seat& own = seat(rank);
  return own.joined = own.joined || rendezvous::has_joined(*post_.store, rank, own.restarts);
}

std::set<int> Crew::waiting(bool broken) {
  std::set<int> ranks;
  for (const int rank : running_) {
    if (joins_ && !has_joined(rank)) ranks.insert(rank);
  }
  try {
    for (const context::Card& card : broken ? context::waiting(*post_.store) : std::vector<context::Card>()) {
      if (card.size == post_.size && !card.veteran) ranks.insert(card.rank);
    }
  } catch (const Error&) {
    // The store is out of reach just now, and the next look may do better.
  }
  return ranks;
}

bool Crew::stalled(bool broken) {
  const std::set<int> waiters = waiting(broken);
  const auto idle = [&](const auto& entry) { return waiters.contains(entry.second) || is_frozen(entry.first); };
  return !suspended_ && std::ranges::all_of(ranks_, idle);
}

void Crew::cull(bool broken) {
  const std::set<int> waiters = waiting(broken);
  for (const auto& [pid, rank] : ranks_) {
    if (is_frozen(pid)) {
      relay_.say(fmt::format("killing rank {}: it is stopped, and no other rank is at work", rank));
    } else if (broken && waiters.contains(rank)) {
      relay_.say(fmt::format("killing rank {}: it waits for a job that can no longer be whole", rank));
    } else {
      continue;
    }
    signal_family(pid, SIGKILL);
  }
}

void Crew::dismiss(int /*status*/) { end_children(afterlife); }

}  // namespace colligo::cli
