#include "run/guard.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <cerrno>
#include <cstdio>

#include "run/processes.hpp"
#include "util/descriptor.hpp"

namespace colligo::cli {
namespace {

constexpr int front_died = SIGPWR;

Signals take_signals() {
  Signals signals{};
  sigemptyset(&signals.awaited);
  for (const int number : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT}) {
    struct sigaction inherited {};
    sigaction(number, nullptr, &inherited);
    // Leaves an ignored signal ignored, as nohup needs.
    if (inherited.sa_handler != SIG_IGN) sigaddset(&signals.awaited, number);
  }
  struct sigaction deaths_only {};
  deaths_only.sa_handler = SIG_DFL;
  deaths_only.sa_flags = SA_NOCLDSTOP;
  sigaction(SIGCHLD, &deaths_only, nullptr);
  for (const int number : {SIGCHLD, SIGIO, front_died}) sigaddset(&signals.awaited, number);
  sigprocmask(SIG_BLOCK, &signals.awaited, &signals.original_mask);
  return signals;
}

}  // namespace

siginfo_t Signals::next(const Deadline& deadline) const {
  for (siginfo_t info{};;) {
    const auto left = deadline.left().count();
    const timespec timeout{left / 1'000'000'000, left % 1'000'000'000};
    const int number = sigtimedwait(&awaited, &info, &timeout);
    if (number == front_died) {
      kill_children();
      _exit(1);
    }
    if (number > 0) return info;
    if (errno == EAGAIN) return {};
  }
}

int status_for(const std::exception& error) {
  if (const auto* refusal = dynamic_cast<const Refusal*>(&error)) return refusal->status;
  return dynamic_cast<const InvalidArgument*>(&error) != nullptr ? 2 : 1;
}

void fill_standard_streams() {
  for (int fd = 0; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) < 0) checked(open("/dev/null", O_RDWR), "open /dev/null");
  }
}

int guard(const std::function<void(const Signals&)>& work) {
  std::fflush(nullptr);
  const Signals signals = take_signals();
  const pid_t front = getpid();
  const pid_t supervisor = checked(fork(), "start a process");
  if (supervisor == 0) {
    setsid();
    prctl(PR_SET_CHILD_SUBREAPER, 1);  // Orphaned descendants of the ranks become our children.
    prctl(PR_SET_PDEATHSIG, front_died);
    try {
      if (getppid() == front) work(signals);
    } catch (const std::exception& error) {
      kill_children();
      std::fputs(fmt::format("colligo: {}\n", error.what()).c_str(), stderr);
      _exit(status_for(error));
    }
    _exit(1);
  }

  int status = 0;
  while (waitpid(supervisor, &status, WNOHANG) == 0) {
    const int number = sigwaitinfo(&signals.awaited, nullptr);
    if (number > 0 && number != SIGCHLD) kill(supervisor, number);
    if (number == SIGTSTP) raise(SIGSTOP);
  }
  if (WIFSIGNALED(status)) {
    kill_session(supervisor);
    std::fputs(fmt::format("colligo: the job's supervisor {}\n", describe_end(status)).c_str(), stderr);
  }
  return shell_status(status);
}

}  // namespace colligo::cli
