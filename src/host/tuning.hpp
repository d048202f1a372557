#pragma once

#include <cstddef>

namespace colligo::host {

/// Where algorithms switch. All ranks of a group must use the same values; none changes a bit of any result.
struct Tuning {
  /// Bytes that a rank posts in one step, so that they are still in a cache when its peers read them...
  std::size_t chunk;
  /// ...unless that leaves each peer less than this, and the steps themselves would cost more than the misses.
  std::size_t least_piece;
  /// The longest vector that every rank reduces whole. A longer one is reduced in slices, one for each rank.
  std::size_t longest_whole;

  // Across hosts. These never depend on a host's own ranks or cores.

  /// The longest vector that the opening exchange reduces or broadcasts by itself.
  std::size_t longest_carried = 32 << 10;
  /// The most, over all ranks, that it gathers by itself, and that may hop.
  std::size_t longest_joined = 256 << 10;
  /// The longest block that hops to its rank through others, to spare links.
  std::size_t longest_hopping = 1 << 10;
  /// Bytes that a rail takes through the pipeline at a time.
  std::size_t rail_chunk = 512 << 10;

  static constexpr Tuning choose(int ranks, bool crowded) {
    // With too few cores each step costs a context switch per rank.
    if (crowded) return {.chunk = 512 << 10, .least_piece = 64 << 10, .longest_whole = 16 << 10};
    return {.chunk = 64 << 10, .least_piece = 16 << 10, .longest_whole = (32UL << 10) / ranks};
  }
};

}  // namespace colligo::host
