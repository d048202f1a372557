// Places shared memory on the NUMA node of the ranks that read it, because loads stall on remote memory and stores do
// not.
#pragma once

#include <sched.h>

#include <vector>

#include "transport/shm/layout.hpp"

namespace colligo::shm {

/// The NUMA node that this thread runs on, if all of `cores` belong to it; otherwise -1.
int node_of(const cpu_set_t& cores);

struct NumaPlacement {
  Bytes memory;
  int node;
};

/// The preferred nodes for the incoming rings and the slots of `local_rank`, given each local rank's node. Empty if all
/// ranks are on the same node.
std::vector<NumaPlacement> placements(const Layout& layout, const std::vector<int>& nodes, int local_rank);

/// Sets the preferred node with `mbind`, and ignores failure. Affects only pages that have not been touched yet.
void prefer(const NumaPlacement& placement);

}  // namespace colligo::shm
