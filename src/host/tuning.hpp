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

  static constexpr Tuning choose(int ranks, bool crowded) {
    // With too few cores each step costs a context switch per rank.
    if (crowded) return {.chunk = 512 << 10, .least_piece = 64 << 10, .longest_whole = 16 << 10};
    return {.chunk = 64 << 10, .least_piece = 16 << 10, .longest_whole = (32UL << 10) / ranks};
  }
};

}  // namespace colligo::host
