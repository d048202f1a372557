// The launcher's stand-in on one host: it starts that host's ranks, reports their ends, and never outlives the
// launcher.
#pragma once

#include <string>

#include "run/job.hpp"

namespace colligo::cli {

// Both take over this process, and return its exit status.

/// For one that the launcher started. Under srun, `node` is found by the node's name instead.
int run_agent(Via via, int node, const std::string& invitation);

/// For a copy other than the first.
int run_copy(Job job);

}  // namespace colligo::cli
