#include "run/processes.hpp"

#include <fmt/core.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <optional>
#include <sstream>
#include <vector>

#include "util/deadline.hpp"

namespace colligo::cli {
namespace {

struct Process {
  char state = 0;
  pid_t parent = 0;
  pid_t group = 0;
  pid_t session = 0;
};

std::optional<Process> examine(pid_t pid) {
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), line, '\0');
  std::istringstream fields(line.substr(line.rfind(')') + 1));  // Skips the command name, which may hold any character.
  Process process;
  if (!(fields >> process.state >> process.parent >> process.group >> process.session)) return std::nullopt;
  return process;
}

/// Sends SIGKILL to every process for which `chosen` is true. Returns the pids that it could signal.
template <class Predicate>
std::vector<pid_t> kill_each(Predicate chosen) {
  std::vector<pid_t> killed;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    pid_t pid = 0;
    if (!(std::istringstream(entry.path().filename()) >> pid)) continue;
    if (const auto process = examine(pid); process && chosen(*process) && kill(pid, SIGKILL) == 0)
      killed.push_back(pid);
  }
  return killed;
}

}  // namespace

std::string signal_name(int number) {
  // sigabbrev_np is newer than the C library of many clusters.
  static const std::map<int, const char*> names{
      {SIGHUP, "HUP"},   {SIGINT, "INT"},   {SIGQUIT, "QUIT"}, {SIGILL, "ILL"},   {SIGTRAP, "TRAP"}, {SIGABRT, "ABRT"},
      {SIGBUS, "BUS"},   {SIGFPE, "FPE"},   {SIGKILL, "KILL"}, {SIGUSR1, "USR1"}, {SIGSEGV, "SEGV"}, {SIGUSR2, "USR2"},
      {SIGPIPE, "PIPE"}, {SIGALRM, "ALRM"}, {SIGTERM, "TERM"}, {SIGXCPU, "XCPU"}, {SIGXFSZ, "XFSZ"}, {SIGSYS, "SYS"}};
  return names.contains(number) ? fmt::format("SIG{}", names.at(number)) : "a signal";
}

std::string describe_end(int status) {
  if (WIFEXITED(status)) return fmt::format("exited with status {}", WEXITSTATUS(status));
  return fmt::format("was killed by {} (signal {}{})", signal_name(WTERMSIG(status)), WTERMSIG(status),
                     WCOREDUMP(status) ? ", core dumped" : "");
}

int shell_status(int status) { return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status); }

bool is_frozen(pid_t pid) {
  if (examine(pid).value_or(Process()).state == 'T') return true;
  // A process with one thread may be a wrapper, such as a shell, that only waits. It counts as frozen if all of its
  // children are.
  std::error_code gone;
  if (std::distance(std::filesystem::directory_iterator(fmt::format("/proc/{}/task", pid), gone), {}) != 1)
    return false;
  std::ifstream list(fmt::format("/proc/{0}/task/{0}/children", pid));
  const std::vector<pid_t> children(std::istream_iterator<pid_t>(list), {});
  return !children.empty() && std::ranges::all_of(children, is_frozen);
}

void kill_children() {
  const auto is_child = [self = getpid()](const Process& process) { return process.parent == self; };
  while (waitpid(-1, nullptr, WNOHANG) >= 0) {
    const std::vector<pid_t> killed = kill_each(is_child);
    if (killed.empty()) return;  // Any remaining children now run as another user, and cannot be killed.
    for (const pid_t pid : killed) waitpid(pid, nullptr, 0);
  }
}

void end_children(Duration patience) {
  sigset_t deaths;
  sigemptyset(&deaths);
  sigaddset(&deaths, SIGCHLD);
  const timespec pause{0, 20'000'000};
  const Deadline deadline(patience);
  for (pid_t pid = 0; (pid = waitpid(-1, nullptr, WNOHANG)) >= 0 && !deadline.passed();) {
    if (pid == 0) sigtimedwait(&deaths, nullptr, &pause);
  }
  kill_children();
}

void kill_session(pid_t session) {
  const auto is_member = [&](const Process& process) { return process.session == session && process.state != 'Z'; };
  // Repeats, to catch processes forked meanwhile. The passes are bounded, as a process can be stuck in the kernel.
  for (int pass = 0; pass < 100 && !kill_each(is_member).empty(); ++pass) usleep(2000);
}

}  // namespace colligo::cli
