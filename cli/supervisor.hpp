#pragma once

#include <csignal>

#include "job.hpp"

namespace colligo::cli {

/// What the kernel sends the supervisor when the process that the user started is gone.
inline constexpr int front_died = SIGPWR;

struct Signals {
  sigset_t awaited;  ///< Blocked: those to pass on, SIGCHLD and `front_died`.
  sigset_t original_mask;
};

/// Runs the job, and ends this process, which must be a subreaper, with the job's status.
[[noreturn]] void supervise(const Job& job, const Signals& signals);

}  // namespace colligo::cli
