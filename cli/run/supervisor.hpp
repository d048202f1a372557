#pragma once

#include "run/guard.hpp"
#include "run/io_forwarder.hpp"
#include "run/job.hpp"
#include "run/ranks.hpp"

namespace colligo::cli {

/// Forwards signals to the ranks, reports those that fail, and applies `job.on_failure`. Returns the job's exit status.
/// The forwarder's thread may still be stuck in a write, so the caller must then `_exit`.
int supervise(const Job& job, Ranks& ranks, IoForwarder& forwarder, const Signals& signals);

}  // namespace colligo::cli
