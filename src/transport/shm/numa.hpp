// Keeping shared memory on the NUMA node of the ranks that read it. A writer need not wait for memory; a reader must.
#pragma once

#include <sched.h>

#include <vector>

#include "transport/shm/layout.hpp"

namespace colligo::shm {

/// The node that this thread runs on, if it holds all of `cores`; otherwise -1.
int node_of(const cpu_set_t& cores);

struct NumaPlacement {
  Bytes memory;
  int node;
};

/// Where the rank at `local_rank` wants its rings and slots, given each local rank's node. Nothing if there is no
/// choice.
std::vector<NumaPlacement> placements(const Layout& layout, const std::vector<int>& nodes, int local_rank);

/// A wish, which the kernel may refuse. It holds for the pages that are first touched later.
void prefer(const NumaPlacement& placement);

}  // namespace colligo::shm
