// A launcher is two processes, so that either can clean up after the other's kill -9. The front is the one that was
// started; it only passes on signals. The supervisor does the work, in a session of its own: there the terminal's
// signals cannot reach a rank a second time, and rank 0 can read the terminal without owning it.
#pragma once

#include <colligo/error.hpp>
#include <csignal>
#include <functional>

#include "util/deadline.hpp"

namespace colligo::cli {

struct Signals {
  sigset_t awaited;  ///< Blocked: those to pass on, SIGCHLD, SIGIO and the one that tells of the front's death.
  sigset_t original_mask;

  /// The next of them, or number 0 if the deadline comes first. If the front has died, ends the job instead.
  siginfo_t next(const Deadline& deadline) const;
};

/// Whether this signal asks a job to end.
inline bool is_stop(int number) {
  return number == SIGHUP || number == SIGINT || number == SIGQUIT || number == SIGTERM;
}

/// Tells a user who insists from `timeout` and others, which signal both a process and its group.
inline constexpr std::chrono::milliseconds signal_echo(500);

/// Ends the launcher with a particular status.
struct Refusal : Error {
  Refusal(int exit_status, const std::string& text) : Error(text), status(exit_status) {}
  int status;
};

/// The exit status that stands for `error`.
int status_for(const std::exception& error);

/// Keeps our own descriptors from being mistaken for a standard stream that the caller closed.
void fill_standard_streams();

/// Runs `work` in the supervisor, which it must end, and returns the supervisor's status.
int guard(const std::function<void(const Signals&)>& work);

}  // namespace colligo::cli
