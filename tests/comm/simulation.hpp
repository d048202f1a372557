// Thousands of ranks as fibers, each a host of its own, running the real algorithms over a simulated transport.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "coll/hier/hierarchy.hpp"

namespace colligo::test {

/// The most that any rank needed.
struct Cost {
  int rounds = 0;  ///< The longest chain of messages, each sent after the last had arrived.
  std::size_t bytes_sent = 0;
  std::size_t links = 0;
};

struct Schedule {
  Schedule(std::uint64_t number, bool paces = false) : seed(number), paced(paces) {}

  std::uint64_t seed;
  bool paced;  ///< Whether the links count as slow, and two of three ranks have the least window.
};

/// Nothing is buffered: a message moves only when both ends have posted it, at a moment that the seed picks.
/// Throws if the ranks deadlock.
Cost simulate(int ranks, Schedule schedule, const std::function<void(coll::Hierarchy&, int rank)>& body);

}  // namespace colligo::test
