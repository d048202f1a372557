#pragma once

#include "run/guard.hpp"
#include "run/io_forwarder.hpp"
#include "run/job.hpp"
#include "run/ranks.hpp"

namespace colligo::cli {

/// Passes on signals, names the ranks that fail, and does about them what `job` says. Returns the job's status.
/// The forwarder's thread may still be stuck in a write, so the caller must then `_exit`.
int supervise(const Job& job, Ranks& ranks, IoForwarder& forwarder, const Signals& signals);

}  // namespace colligo::cli
