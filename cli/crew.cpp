#include "crew.hpp"

#include <fmt/core.h>
#include <sys/wait.h>

#include "base/settings.hpp"
#include "processes.hpp"
#include "rendezvous/bystander.hpp"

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
                      {"TORCHELASTIC_RESTART_COUNT", "0"},
                      {"TORCHELASTIC_MAX_RESTARTS", "0"},
                      {"TORCHELASTIC_USE_AGENT_STORE", "False"}});
  environment.merge(own_environment());
  environment.erase("TORCHELASTIC_ERROR_FILE");  // An outer torchrun's, and meant for one process.
  environment.emplace("PYTHONUNBUFFERED", "1");  // Or a rank that is ended takes its last words with it.
  return environment;
}

}  // namespace

Descriptor reserve_port(const rendezvous::Endpoint& where) {
  Descriptor port = where.bind();
  if (!port) throw_errno("reserve a port");
  return port;
}

Crew::Crew(const Job& job, const Post& post, const Spawner& spawner, Relay& relay) : post_(post) {
  const std::vector<Cpus> cores = physical_cores(allowed_cpus());
  std::vector<Cpus> shares = job.cpus.empty() && job.bind ? share_out(cores, job.ranks) : job.cpus;
  shares.resize(job.ranks);
  if (!job.cpus.empty()) require_usable(shares);
  const Environment common = common_environment(job, post);

  Descriptor output;
  Descriptor errors;
  const std::vector<pid_t> pids = spawner.start(job.ranks, [&](int local) {
    const int rank = post.first_rank + local;
    Environment environment = common;
    environment["RANK"] = environment["ROLE_RANK"] = std::to_string(rank);
    environment["LOCAL_RANK"] = std::to_string(local);
    const std::size_t threads = job.cpus.empty() ? cores.size() / job.ranks : physical_cores(shares[local]).size();
    if (job.ranks > 1) environment.emplace("OMP_NUM_THREADS", std::to_string(std::max<std::size_t>(threads, 1)));
    const std::string tag = job.tag ? fmt::format("[{}] ", rank) : "";
    output = relay.open(STDOUT_FILENO, tag);
    errors = relay.open(STDERR_FILENO, tag);
    return Spawner::Child{job.command,
                          std::move(environment),
                          {rank == 0 ? STDIN_FILENO : -1, output.get(), errors.get()},
                          shares[local]};
  });
  for (int local = 0; local < job.ranks; ++local) running_.insert(ranks_[pids[local]] = post.first_rank + local);
}

std::vector<Ending> Crew::collect(pid_t earliest) {
  std::vector<Ending> endings;
  const auto reap = [&](pid_t which) {
    int status = 0;
    const pid_t pid = waitpid(which, &status, WNOHANG);
    if (const auto rank = ranks_.extract(pid)) {
      running_.erase(rank.mapped());
      endings.push_back(
          {rank.mapped(), pid, status, status != 0 && rendezvous::is_bystander(*post_.store, post_.node, pid)});
    }
    return pid > 0;
  };
  if (earliest > 0) reap(earliest);
  while (reap(-1)) {
  }
  return endings;
}

void Crew::signal(int number) {
  for (const auto& [pid, rank] : ranks_) {
    kill(-pid, number);
    if (getpgid(pid) != pid) kill(pid, number);  // It has moved to another group.
  }
}

void Crew::dismiss(int /*status*/) { end_children(afterlife); }

}  // namespace colligo::cli
