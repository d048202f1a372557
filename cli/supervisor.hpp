#pragma once

#include "guard.hpp"
#include "ranks.hpp"
#include "relay.hpp"

namespace colligo::cli {

/// Passes on signals, names the rank that failed first, and ends the others after `grace`. Returns the job's status.
/// The relay's thread may still be stuck in a write, so the caller must then `_exit`.
int supervise(Ranks& ranks, Relay& relay, Duration grace, const Signals& signals);

}  // namespace colligo::cli
