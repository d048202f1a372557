#include "run/supervisor.hpp"

#include <fmt/core.h>
#include <sys/wait.h>

#include <algorithm>
#include <optional>

#include "run/processes.hpp"
#include "run/recovery.hpp"
#include "util/rank_format.hpp"

namespace colligo::cli {
namespace {

using namespace std::chrono_literals;

constexpr Duration never = Duration::max();
constexpr Duration term_to_kill = 2s;
// The least time from a stop signal to SIGKILL, so that a handler can save its work.
constexpr Duration signal_to_kill = 10s;
constexpr Duration output_drain_timeout = 3s;  // How long to wait for remaining output after a stop signal.

class Supervisor {
 public:
  Supervisor(const Job& job, Ranks& ranks, IoForwarder& forwarder, const Signals& signals)
      : ranks_(ranks),
        forwarder_(forwarder),
        grace_(job.grace),
        signals_(signals),
        alone_(ranks.running().size() == 1) {
    if (job.on_failure != OnFailure::stop) recovery_.emplace(job, ranks);
  }

  int run() {
    forwarder_.start([] { kill(getpid(), SIGCHLD); });
    while (!ranks_.running().empty()) {
      if (!recovering()) {
        if (!attend(next_step_)) escalate();
      } else if (!attend(recovery_->next_look())) {
        recovery_->look();
      }
    }
    report_failures();
    // Takes the status from `recovery_`, unless a rank exited with 0 after a stop signal. Such a rank has saved its
    // work, so the job counts as a success despite earlier failures.
    if (recovery_ && status_ == 0 && !(stop_signal_ && finished_)) status_ = recovery_->status();
    ranks_.dismiss(status_);
    forwarder_.finish();
    // Waits for the output to be written. As in any program, a slow reader can delay that without limit, unless a stop
    // signal comes.
    while (!forwarder_.done() && attend(Deadline(stop_signal_ ? output_drain_timeout : never))) {
    }
    ranks_.release();
    if (status_ == 0 && !forwarder_.done()) return 128 + stop_signal_.value_or(0);
    return status_ == 0 && forwarder_.failed() ? 1 : status_;
  }

 private:
  /// Deals with one signal. Returns false if the deadline came first.
  bool attend(const Deadline& deadline) {
    const siginfo_t info = signals_.next(deadline);
    if (info.si_signo == SIGCHLD || info.si_signo == SIGIO) {
      note(ranks_.collect(info.si_signo == SIGCHLD ? info.si_pid : 0));
    } else if (is_stop(info.si_signo)) {
      stop(info.si_signo);
    } else if (info.si_signo != 0) {
      ranks_.signal(info.si_signo);
    }
    return info.si_signo != 0;
  }

  void stop(int number) {
    if (!stop_signal_) {
      stop_signal_ = number;
      echoes_end_ = Deadline(signal_echo);
      schedule(SIGKILL, std::max(grace_, signal_to_kill));
      ranks_.signal(number);
    } else if (echoes_end_.passed()) {
      schedule(SIGKILL, 0s);
    }
  }

  /// Whether the job goes on after a failure. It does not once it has been told to stop, or could not be started.
  bool recovering() const { return recovery_ && !stop_signal_ && status_ == 0; }

  void note(const std::vector<RankExit>& exits) {
    const auto unstarted = [](const RankExit& rank_exit) { return !rank_exit.trouble.empty() && !rank_exit.host_lost; };
    if (recovering() && std::ranges::none_of(exits, unstarted)) {
      for (const std::string& text : recovery_->note(exits)) say(text);
    } else {
      for (const RankExit& rank_exit : exits) note(rank_exit);
    }
  }

  void note(const RankExit& rank_exit) {
    if (rank_exit.status == 0) {
      finished_ = true;
      return;
    }
    if (status_ == 0 && unreported_.empty() && !stop_signal_) schedule(SIGTERM, grace_);
    if (status_ == 0 && rank_exit.secondary_failure) {
      unreported_.push_back(rank_exit);  // Reported later: the rank that caused this failure may not have exited yet.
    } else {
      unreported_.insert(unreported_.begin(), rank_exit);
      report_failures();
    }
  }

  void report_failures() {
    for (const RankExit& rank_exit : std::exchange(unreported_, {})) {
      const char* order = status_ != 0 ? "then " : alone_ ? "" : "failed first: it ";
      if (status_ == 0) status_ = shell_status(rank_exit.status);
      const bool our_doing =
          WIFSIGNALED(rank_exit.status) && (WTERMSIG(rank_exit.status) == stop_signal_ || escalated_);
      if (!rank_exit.trouble.empty()) {
        say(rank_exit.trouble);
      } else if (!our_doing) {
        say(fmt::format("{} {}{}", rank_exit.who(), order, describe_end(rank_exit.status)));
      }
    }
  }

  void schedule(int number, Duration delay) {
    next_signal_ = number;
    next_step_ = Deadline(delay);
  }

  void escalate() {
    report_failures();
    const std::vector<int> left(ranks_.running().begin(), ranks_.running().end());
    say(fmt::format("ending {} with {}", name_ranks(left), signal_name(next_signal_)));
    escalated_ = true;
    ranks_.signal(next_signal_);
    schedule(SIGKILL, next_signal_ == SIGKILL ? never : term_to_kill);
  }

  void say(const std::string& text) {
    forwarder_.say(text);
    ranks_.echo(text);
  }

  Ranks& ranks_;
  IoForwarder& forwarder_;
  Duration grace_;
  const Signals& signals_;
  bool alone_;
  std::optional<Recovery> recovery_;
  std::vector<RankExit> unreported_;
  bool finished_ = false;  // Some rank exited with 0 while `recovering()` was false.
  int status_ = 0;
  std::optional<int> stop_signal_;  // The first stop signal received.
  Deadline echoes_end_{never};
  Deadline next_step_{never};
  int next_signal_ = SIGTERM;
  bool escalated_ = false;
};

}  // namespace

int supervise(const Job& job, Ranks& ranks, IoForwarder& forwarder, const Signals& signals) {
  return Supervisor(job, ranks, forwarder, signals).run();
}

}  // namespace colligo::cli
