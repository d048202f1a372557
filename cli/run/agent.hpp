// The agent is the launcher's process on each host. It starts that host's ranks, reports their exits, and never
// outlives the launcher.
#pragma once

#include <string>

#include "run/job.hpp"

namespace colligo::cli {

// Both take over this process, and return its exit status.

/// Runs an agent that the launcher started. Under srun, `node` is ignored and found from the Slurm node's name.
int run_agent(Via via, int node, const std::string& invitation);

/// Runs a copy of `colligo run` with a --node-rank above 0, as an agent of copy 0.
int run_copy(Job job);

}  // namespace colligo::cli
