// Places shared memory on the NUMA node of the ranks that read it, because loads stall on remote memory and stores do
// not.
#pragma once

#include <sched.h>

#include <optional>
#include <vector>

#include "transport/shm/ring_layout.hpp"

namespace colligo::shm {

/// The NUMA node that this thread runs on, if all of `cores` belong to it; otherwise -1.
int node_of(const cpu_set_t& cores);

struct NumaPlacement {
  Bytes memory;
  int node;
};

/// The preferred node for the incoming rings of `local_rank`, given each local rank's node. Nothing if it has none, or
/// if all ranks are on the same node.
std::optional<NumaPlacement> placement_of(const RingLayout& layout, const std::vector<int>& nodes, int local_rank);
/// The same for its slots.
std::optional<NumaPlacement> placement_of(const Layout& layout, const std::vector<int>& nodes, int local_rank);

/// Sets the preferred node with `mbind`, and ignores failure. Affects only pages that have not been touched yet.
void prefer(const NumaPlacement& placement);

}  // namespace colligo::shm
