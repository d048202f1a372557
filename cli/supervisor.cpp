#include "supervisor.hpp"

#include <fmt/core.h>
#include <fmt/format.h>
#include <sys/wait.h>

#include <cerrno>
#include <optional>
#include <system_error>

#include "base/deadline.hpp"
#include "processes.hpp"
#include "relay.hpp"
#include "rendezvous/bystander.hpp"
#include "spawn.hpp"

namespace colligo::cli {
namespace {

using namespace std::chrono_literals;

constexpr Duration never = Duration::max();
constexpr Duration term_to_kill = 2s;
constexpr Duration signal_to_kill = 10s;  // At least; time for a handler to save its work.
constexpr Duration echo = 500ms;          // `timeout` and others signal both a process and its group.
constexpr Duration afterlife = 1s;        // For what the ranks leave running, such as a `tee`, to end by itself.

class Supervisor {
 public:
  Supervisor(const Job& job, const Signals& signals)
      : job_(job), signals_(signals), spawned_(spawn(job, relay_, signals.original_mask)) {
    for (int rank = 0; rank < job.ranks; ++rank) running_[spawned_.pids[rank]] = rank;
    relay_.start([] { kill(getpid(), SIGCHLD); });
  }

  int run() {
    if (spawned_.exec_error != 0) {
      relay_.say(
          fmt::format("cannot run \"{}\": {}", job_.command[0], std::generic_category().message(spawned_.exec_error)));
      status_ = spawned_.exec_error == ENOENT ? 127 : 126;
    } else {
      while (!running_.empty()) {
        if (!attend(next_step_)) escalate();
      }
      report_failures();
      for (const Deadline deadline(afterlife); reap_all() && attend(deadline);) {
      }
    }
    kill_children();
    relay_.finish();
    // Output waits for its reader for as long as any program's would: until a signal says to stop.
    while (!relay_.done() && attend(stop_signal_ ? Deadline(afterlife) : Deadline(never))) {
    }
    if (status_ == 0 && !relay_.done()) return 128 + stop_signal_.value_or(0);
    return status_ == 0 && relay_.failed() ? 1 : status_;
  }

 private:
  struct Failure {
    int rank;
    pid_t pid;
    int status;
  };

  /// Deals with one signal. Returns false if the deadline came first.
  bool attend(const Deadline& deadline) {
    const auto left = deadline.left().count();
    const timespec timeout{left / 1'000'000'000, left % 1'000'000'000};
    siginfo_t info{};
    const int number = sigtimedwait(&signals_.awaited, &info, &timeout);
    switch (number) {
      case -1: return errno != EAGAIN;
      case front_died: kill_children(); _exit(1);
      case SIGCHLD:
        reap(info.si_pid);  // Deaths that pile up leave one signal, which tells of the earliest.
        reap_all();
        break;
      case SIGHUP:
      case SIGINT:
      case SIGQUIT:
      case SIGTERM: stop(number); break;
      default: signal_ranks(number);
    }
    return true;
  }

  void stop(int number) {
    if (!stop_signal_) {
      stop_signal_ = number;
      echoes_end_ = Deadline(echo);
      schedule(SIGKILL, std::max(job_.grace, signal_to_kill));
      signal_ranks(number);
    } else if (echoes_end_.passed()) {
      schedule(SIGKILL, 0s);
    }
  }

  /// Returns whether any child is left.
  bool reap_all() {
    pid_t pid = 0;
    while ((pid = reap(-1)) > 0) {
    }
    return pid == 0;
  }

  pid_t reap(pid_t which) {
    int status = 0;
    const pid_t pid = waitpid(which, &status, WNOHANG);
    const auto rank = running_.extract(pid);
    if (!rank || status == 0) return pid;
    if (status_ == 0 && unreported_.empty() && !stop_signal_) schedule(SIGTERM, job_.grace);
    const Failure failure{rank.mapped(), pid, status};
    if (status_ == 0 && rendezvous::is_bystander(*spawned_.store, pid)) {
      unreported_.push_back(failure);  // The rank that it lost may still be on its way out.
    } else {
      unreported_.insert(unreported_.begin(), failure);
      report_failures();
    }
    return pid;
  }

  void report_failures() {
    for (const auto& [rank, pid, status] : std::exchange(unreported_, {})) {
      const char* order = status_ != 0 ? "then " : job_.ranks > 1 ? "failed first: it " : "";
      if (status_ == 0) status_ = shell_status(status);
      const bool our_doing = WIFSIGNALED(status) && (WTERMSIG(status) == stop_signal_ || ending_);
      if (!our_doing) relay_.say(fmt::format("rank {} (pid {}) {}{}", rank, pid, order, describe_end(status)));
    }
  }

  void schedule(int number, Duration delay) {
    next_signal_ = number;
    next_step_ = Deadline(delay);
  }

  void escalate() {
    report_failures();
    std::vector<int> ranks;
    ranks.reserve(running_.size());
    for (const auto& [pid, rank] : running_) ranks.push_back(rank);
    std::ranges::sort(ranks);
    relay_.say(fmt::format("ending rank{} {} with {}", ranks.size() > 1 ? "s" : "", fmt::join(ranks, ", "),
                           signal_name(next_signal_)));
    ending_ = true;
    signal_ranks(next_signal_);
    schedule(SIGKILL, next_signal_ == SIGKILL ? never : term_to_kill);
  }

  void signal_ranks(int number) const {
    for (const auto& [pid, rank] : running_) {
      kill(-pid, number);
      if (getpgid(pid) != pid) kill(pid, number);  // It has moved to another group.
    }
  }

  const Job& job_;
  const Signals& signals_;
  Relay relay_;
  Spawned spawned_;
  std::map<pid_t, int> running_;
  std::vector<Failure> unreported_;
  int status_ = 0;
  std::optional<int> stop_signal_;  // The first that asked the job to end.
  Deadline echoes_end_{never};
  Deadline next_step_{never};
  int next_signal_ = SIGTERM;
  bool ending_ = false;
};

}  // namespace

void supervise(const Job& job, const Signals& signals) {
  Supervisor supervisor(job, signals);
  _exit(supervisor.run());
}

}  // namespace colligo::cli
