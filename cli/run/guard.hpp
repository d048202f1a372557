// A launcher is two processes, so that either can clean up if the other gets SIGKILL. The front is the process that was
// started; it only forwards signals. Its child, the supervisor, does the work in a session of its own. There a signal
// from the terminal cannot reach a rank both directly and by forwarding, and rank 0 can read the terminal without being
// in its foreground process group.
#pragma once

#include <colligo/error.hpp>
#include <csignal>
#include <functional>

#include "util/deadline.hpp"

namespace colligo::cli {

struct Signals {
  sigset_t awaited;  ///< Blocked signals: those to forward, SIGCHLD, SIGIO and the one sent when the front dies.
  sigset_t original_mask;

  /// Waits for one of `awaited`; `si_signo` is 0 if the deadline passes. If the front has died, kills the job and
  /// exits.
  siginfo_t next(const Deadline& deadline) const;
};

/// Whether this signal asks a job to end.
inline bool is_stop(int number) {
  return number == SIGHUP || number == SIGINT || number == SIGQUIT || number == SIGTERM;
}

/// A second stop signal within this time counts as a duplicate, and not as the user asking again. Tools such as
/// `timeout` signal both a process and its group.
inline constexpr std::chrono::milliseconds signal_echo(500);

/// An error that ends the launcher with the exit status `status`.
struct Refusal : Error {
  Refusal(int exit_status, const std::string& text) : Error(text), status(exit_status) {}
  int status;
};

/// The exit status that stands for `error`.
int status_for(const std::exception& error);

/// Opens /dev/null on any closed standard stream, so that none of our own descriptors gets the number 0, 1 or 2.
void fill_standard_streams();

/// Forks the supervisor and runs `work` there; `work` must exit instead of returning. Returns the supervisor's status.
int guard(const std::function<void(const Signals&)>& work);

}  // namespace colligo::cli
