#include "spawn.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include <cerrno>

#include "base/process.hpp"
#include "base/settings.hpp"
#include "cores.hpp"
#include "rendezvous/endpoint.hpp"

namespace colligo::cli {
namespace {

using Environment = std::map<std::string, std::string>;

constexpr const char* loopback = "127.0.0.1";

/// What all ranks have in common. The names are torchrun's.
Environment job_environment(const Job& job, const Spawned& spawned, const std::string& token, std::size_t cores) {
  const std::string size = std::to_string(job.ranks);
  Environment environment = job.environment;
  environment.insert({{settings::store, spawned.store->address()},
                      {settings::token, token},
                      {"WORLD_SIZE", size},
                      {"LOCAL_WORLD_SIZE", size},
                      {"ROLE_WORLD_SIZE", size},
                      {"ROLE_NAME", "default"},
                      {"GROUP_RANK", "0"},
                      {"GROUP_WORLD_SIZE", "1"},
                      {"MASTER_ADDR", loopback},
                      {"MASTER_PORT", std::to_string(rendezvous::Endpoint::bound_to(spawned.master_port).port())},
                      {"TORCHELASTIC_RUN_ID", random_token()},
                      {"TORCHELASTIC_RESTART_COUNT", "0"},
                      {"TORCHELASTIC_MAX_RESTARTS", "0"},
                      {"TORCHELASTIC_USE_AGENT_STORE", "False"}});
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (const auto equals = text.find('='); equals != std::string::npos) {
      environment.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  environment.erase("TORCHELASTIC_ERROR_FILE");  // An outer torchrun's, and meant for one process.
  environment.emplace("PYTHONUNBUFFERED", "1");  // Or a rank that is ended takes its last words with it.
  if (job.ranks > 1)
    environment.emplace("OMP_NUM_THREADS", std::to_string(std::max<std::size_t>(cores / job.ranks, 1)));
  return environment;
}

std::vector<std::string> rank_environment(Environment environment, int rank) {
  for (const char* name : {"RANK", "LOCAL_RANK", "ROLE_RANK"}) environment[name] = std::to_string(rank);
  std::vector<std::string> entries;
  entries.reserve(environment.size());
  for (const auto& [name, value] : environment) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

std::vector<char*> pointers_to(const std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(), [](const auto& text) { return const_cast<char*>(text.c_str()); });
  return pointers;
}

/// The launcher holds three descriptors for each rank. Returns the limit that the ranks should keep.
rlimit raise_descriptor_limit() {
  rlimit original{};
  getrlimit(RLIMIT_NOFILE, &original);
  const rlimit raised{original.rlim_max, original.rlim_max};
  setrlimit(RLIMIT_NOFILE, &raised);
  return original;
}

}  // namespace

Spawned spawn(const Job& job, Relay& relay, const sigset_t& signal_mask) {
  const rlimit descriptor_limit = raise_descriptor_limit();
  const std::string token = random_token();
  Spawned spawned;
  spawned.store = tcp_store({.address = loopback, .serve = true, .token = token});
  // Bound with SO_REUSEADDR but not listening: torch can still serve there, and the kernel offers it to nobody else.
  spawned.master_port = rendezvous::Endpoint::resolve(loopback, 0).front().bind();
  if (!spawned.master_port) throw_errno("reserve a port");

  const std::vector<Cpus> cores = physical_cores(allowed_cpus());
  const std::vector<Cpus> shares = job.bind ? share_out(cores, job.ranks) : std::vector<Cpus>();
  const Environment common = job_environment(job, spawned, token, cores.size());
  const std::vector<char*> arguments = pointers_to(job.command);
  const Descriptor no_input(checked(open("/dev/null", O_RDONLY | O_CLOEXEC), "open /dev/null"));
  std::array<int, 2> ends{};
  checked(pipe2(ends.data(), O_CLOEXEC), "open a pipe");
  const Descriptor exec_errors(ends[0]);
  Descriptor exec_error_writer(ends[1]);
  const pid_t supervisor = getpid();

  for (int rank = 0; rank < job.ranks; ++rank) {
    const std::string tag = job.tag ? fmt::format("[{}] ", rank) : "";
    const Descriptor output = relay.open(STDOUT_FILENO, tag);
    const Descriptor errors = relay.open(STDERR_FILENO, tag);
    const std::vector<std::string> entries = rank_environment(common, rank);
    const std::vector<char*> environment = pointers_to(entries);
    const CpuMask cpus = mask_of(shares.empty() ? Cpus() : shares[rank]);
    const pid_t pid = checked(fork(), fmt::format("start rank {}", rank));
    if (pid == 0) {  // The store has a thread, so nothing here may allocate.
      setpgid(0, 0);
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() != supervisor) _exit(1);
      if (rank != 0) dup2(no_input.get(), STDIN_FILENO);
      dup2(output.get(), STDOUT_FILENO);
      dup2(errors.get(), STDERR_FILENO);
      if (!shares.empty()) sched_setaffinity(0, sizeof cpus, cpus.data());
      setrlimit(RLIMIT_NOFILE, &descriptor_limit);
      sigprocmask(SIG_SETMASK, &signal_mask, nullptr);
      execvpe(arguments[0], arguments.data(), environment.data());
      const int code = errno;
      _exit(write(exec_error_writer.get(), &code, sizeof code) < 0 ? 1 : 127);
    }
    spawned.pids.push_back(pid);
  }
  // The pipe ends once every rank has reached its program, and so has its process group.
  exec_error_writer = {};
  checked(read(exec_errors.get(), &spawned.exec_error, sizeof spawned.exec_error), "hear from the ranks");
  return spawned;
}

}  // namespace colligo::cli
