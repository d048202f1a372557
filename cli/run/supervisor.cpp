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
constexpr Duration signal_to_kill = 10s;  // At least; time for a handler to save its work.
constexpr Duration last_error = 3s;       // For output, in a job that was told to stop.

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
    // Ranks that save their work when told to stop have finished, whatever was lost before.
    if (recovery_ && status_ == 0 && !(stop_signal_ && finished_)) status_ = recovery_->status();
    ranks_.dismiss(status_);
    forwarder_.finish();
    // Output waits for its reader for as long as any program's would: until a signal says to stop.
    while (!forwarder_.done() && attend(Deadline(stop_signal_ ? last_error : never))) {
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
      unreported_.push_back(rank_exit);  // The rank that it lost may still be on its way out.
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
          WIFSIGNALED(rank_exit.status) && (WTERMSIG(rank_exit.status) == stop_signal_ || rank_exit_);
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
    rank_exit_ = true;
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
  bool finished_ = false;  // Some rank has, and `recovery_` was not told.
  int status_ = 0;
  std::optional<int> stop_signal_;  // The first that asked the job to end.
  Deadline echoes_end_{never};
  Deadline next_step_{never};
  int next_signal_ = SIGTERM;
  bool rank_exit_ = false;
};

}  // namespace

int supervise(const Job& job, Ranks& ranks, IoForwarder& forwarder, const Signals& signals) {
  return Supervisor(job, ranks, forwarder, signals).run();
}

}  // namespace colligo::cli
