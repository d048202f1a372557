// A job has two processes besides its ranks, so that either can clean up after the other's kill -9. The front is the
// one that the user started; it only passes on signals. The supervisor does the work, in a session of its own: there
// the terminal's signals cannot reach a rank a second time, and rank 0 can read the terminal without owning it.
#include "job.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdio>

#include "base/descriptor.hpp"
#include "processes.hpp"
#include "supervisor.hpp"

namespace colligo::cli {
namespace {

/// Keeps our own descriptors from being mistaken for a standard stream that the caller closed.
void fill_standard_streams() {
  for (int fd = 0; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) < 0) checked(open("/dev/null", O_RDWR), "open /dev/null");
  }
}

Signals take_signals() {
  Signals signals{};
  sigemptyset(&signals.awaited);
  for (const int number : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT}) {
    struct sigaction inherited {};
    sigaction(number, nullptr, &inherited);
    if (inherited.sa_handler != SIG_IGN) sigaddset(&signals.awaited, number);  // As under nohup.
  }
  struct sigaction deaths_only {};
  deaths_only.sa_handler = SIG_DFL;
  deaths_only.sa_flags = SA_NOCLDSTOP;
  sigaction(SIGCHLD, &deaths_only, nullptr);
  sigaddset(&signals.awaited, SIGCHLD);
  sigaddset(&signals.awaited, front_died);
  sigprocmask(SIG_BLOCK, &signals.awaited, &signals.original_mask);
  return signals;
}

[[noreturn]] void become_supervisor(const Job& job, const Signals& signals, pid_t front) {
  setsid();
  prctl(PR_SET_CHILD_SUBREAPER, 1);  // Whatever a rank leaves behind becomes our child.
  prctl(PR_SET_PDEATHSIG, front_died);
  if (getppid() != front) _exit(1);
  try {
    supervise(job, signals);
  } catch (const std::exception& error) {
    kill_children();
    std::fputs(fmt::format("colligo: {}\n", error.what()).c_str(), stderr);
  }
  _exit(1);
}

}  // namespace

int run_job(const Job& job) {
  std::fflush(nullptr);
  fill_standard_streams();
  const Signals signals = take_signals();
  const pid_t front = getpid();
  const pid_t supervisor = checked(fork(), "start a process");
  if (supervisor == 0) become_supervisor(job, signals, front);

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
