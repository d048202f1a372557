#include "run/spawner.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/prctl.h>

#include <cerrno>
#include <system_error>

namespace colligo::cli {
namespace {

std::vector<char*> pointers_to(const std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(), [](const auto& text) { return const_cast<char*>(text.c_str()); });
  return pointers;
}

struct ExecFailure {
  int child;
  int code;
};

}  // namespace

Environment own_environment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (const auto equals = text.find('='); equals != std::string::npos) {
      environment.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return environment;
}

Spawner::Spawner(const Signals& signals) : signal_mask_(signals.original_mask) {
  getrlimit(RLIMIT_NOFILE, &descriptor_limit_);
  const rlimit raised{descriptor_limit_.rlim_max, descriptor_limit_.rlim_max};
  setrlimit(RLIMIT_NOFILE, &raised);
}

std::vector<pid_t> Spawner::start(int count, const std::function<Child(int)>& child) const {
  const Descriptor nothing(checked(open("/dev/null", O_RDWR | O_CLOEXEC), "open /dev/null"));
  std::array<int, 2> ends{};
  checked(pipe2(ends.data(), O_CLOEXEC), "open a pipe");
  const Descriptor failures(ends[0]);
  Descriptor failure_writer(ends[1]);
  const pid_t parent = getpid();

  std::vector<pid_t> pids;
  std::vector<std::string> programs;
  for (int index = 0; index < count; ++index) {
    const Child next = child(index);
    std::vector<std::string> entries;
    for (const auto& [name, value] : next.environment) entries.push_back(fmt::format("{}={}", name, value));
    const std::vector<char*> arguments = pointers_to(next.command);
    const std::vector<char*> environment = pointers_to(entries);
    const CpuMask cpus = mask_of(next.cpus);
    programs.push_back(next.command.front());
    pids.push_back(checked(fork(), "start a process"));
    if (pids.back() != 0) continue;
    // In the child. The parent may have had a store's thread running at the fork, so nothing here may allocate.
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(1);
    for (int fd = 0; fd <= STDERR_FILENO; ++fd) dup2(next.streams[fd] < 0 ? nothing.get() : next.streams[fd], fd);
    if (!next.cpus.empty()) sched_setaffinity(0, sizeof cpus, cpus.data());
    if (!next.raise_descriptor_limit) setrlimit(RLIMIT_NOFILE, &descriptor_limit_);
    sigprocmask(SIG_SETMASK, &signal_mask_, nullptr);
    execvpe(arguments[0], arguments.data(), environment.data());
    const ExecFailure failure{index, errno};
    _exit(write(failure_writer.get(), &failure, sizeof failure) < 0 ? 1 : 127);
  }
  // Waits for end of file on the pipe, which comes once every child has called exec, and so has its own process group.
  failure_writer = {};
  if (ExecFailure failure{}; checked(read(failures.get(), &failure, sizeof failure), "hear from a child") > 0) {
    throw Refusal(failure.code == ENOENT ? 127 : 126, fmt::format("cannot run \"{}\": {}", programs[failure.child],
                                                                  std::generic_category().message(failure.code)));
  }
  return pids;
}

}  // namespace colligo::cli
