#include "transport/shm/numa.hpp"

#include <fmt/core.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bitset>
#include <set>

#include "transport/shm/heap.hpp"

namespace colligo::shm {
namespace {

constexpr unsigned max_nodes = 1024;

}  // namespace

int node_of(const cpu_set_t& cores) {
  unsigned node = 0;
  if (syscall(SYS_getcpu, nullptr, &node, nullptr) != 0 || node >= max_nodes) return -1;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!CPU_ISSET(core, &cores)) continue;
    if (access(fmt::format("/sys/devices/system/node/node{}/cpu{}", node, core).c_str(), F_OK) != 0) return -1;
  }
  return static_cast<int>(node);
}

std::vector<NumaPlacement> placements(const Layout& layout, const std::vector<int>& nodes, int local_rank) {
  std::set<int> others;
  for (int other = 0; other < std::ssize(nodes); ++other) {
    if (other != local_rank) others.insert(nodes[other]);
  }
  const int own = nodes[local_rank];
  if (others.empty() || others == std::set{own}) return {};

  std::vector<NumaPlacement> wanted;
  if (own >= 0) wanted.push_back({{layout.ring(0, local_rank), nodes.size() * layout.ring_bytes()}, own});
  // Place this rank's slots on their readers' node, if all readers are on one. With two ranks the slots swap owners at
  // each step, so they are left where they are.
  if (others.size() == 1 && *others.begin() >= 0 && nodes.size() > 2) {
    wanted.push_back({std::as_writable_bytes(std::span(&layout.slot(local_rank, 0), 2)), *others.begin()});
  }
  return wanted;
}

void prefer(const NumaPlacement& placement) {
  const auto address = reinterpret_cast<std::uintptr_t>(placement.memory.data());
  const auto [start, end] = heap::whole_pages(address, placement.memory.size());
  const auto nodes = std::bitset<max_nodes>().set(placement.node);
  syscall(SYS_mbind, address + start, end - start, MPOL_PREFERRED, &nodes, max_nodes + 1, 0);
}

}  // namespace colligo::shm
