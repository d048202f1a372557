#include "transport/shm/numa.hpp"

#include <fmt/core.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bitset>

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

std::optional<NumaPlacement> placement_of(const RingLayout& layout, const std::vector<int>& nodes, int local_rank) {
  const int own = nodes[local_rank];
  if (own < 0 || std::ranges::count(nodes, own) == std::ssize(nodes)) return std::nullopt;
  return NumaPlacement{{layout.ring(0, local_rank), nodes.size() * layout.ring_bytes()}, own};
}

std::optional<NumaPlacement> placement_of(const Layout& layout, const std::vector<int>& nodes, int local_rank) {
  // The slots move only if all their readers are on one other node. With two ranks the slots swap owners at each step,
  // so they are left where they are.
  if (nodes.size() <= 2) return std::nullopt;
  const int readers = nodes[local_rank == 0 ? 1 : 0];
  const bool all_others = readers != nodes[local_rank] && std::ranges::count(nodes, readers) == std::ssize(nodes) - 1;
  if (readers < 0 || !all_others) return std::nullopt;
  return NumaPlacement{std::as_writable_bytes(std::span(&layout.slot(local_rank, 0), 2)), readers};
}

void prefer(const NumaPlacement& placement) {
  const auto address = reinterpret_cast<std::uintptr_t>(placement.memory.data());
  const auto [start, end] = heap::whole_pages(address, placement.memory.size());
  const auto nodes = std::bitset<max_nodes>().set(placement.node);
  syscall(SYS_mbind, address + start, end - start, MPOL_PREFERRED, &nodes, max_nodes + 1, 0);
}

}  // namespace colligo::shm
