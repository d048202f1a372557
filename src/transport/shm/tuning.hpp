#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace colligo::shm {

/// What the job's ranks on a host have to work with: the least that any has, so that all find the same.
struct Hardware {
  bool oversubscribed = false;  ///< More ranks than cores.
  int own_cores = 1;            ///< That no other rank may run on.
  std::size_t core_cache = 512 << 10;
  std::size_t last_cache = 32 << 20;
  bool slow_rewrites = false;  ///< Writing over what another core has only read takes many times as long as a copy.
};

/// Where algorithms switch. All ranks of a group must use the same values; none changes a bit of any result.
struct Tuning {
  /// Bytes that a rank posts in one step, so that they are still in a cache when its peers read them...
  std::size_t chunk;
  /// ...unless that leaves each peer less than this, and the steps themselves would cost more than the misses.
  std::size_t least_piece;
  /// The longest vector that every rank reduces whole. A longer one is reduced in slices, one for each rank.
  std::size_t longest_whole;
  /// The shortest allocated buffer that peers use where it lies, which costs a second step.
  std::size_t least_zero_copy = 16 << 10;
  /// The shortest output that is written past the caches, which it would only flush.
  std::size_t least_streamed = SIZE_MAX;
  /// The shortest lane or frame whose lines its only reader claims.
  std::size_t least_claimed = SIZE_MAX;
  /// The longest coalesced call that is packed with its neighbours: copying it twice must beat the step that it saves.
  std::size_t longest_packed = 4 << 10;

  /// The threads of a rank that copy and reduce in a long call, from which length on, and the least that each takes.
  int copy_threads = 1;
  std::size_t least_for_threads = 4 << 20;
  std::size_t least_share = 64 << 10;

  /// The children of each node in the tree that tells when a step is complete. With none, everyone watches everyone.
  int fan_in = 0;

  // Across hosts. These never depend on a host's own ranks or cores.

  /// The longest vector that the opening exchange reduces or broadcasts by itself.
  std::size_t longest_carried = 32 << 10;
  /// The most, over all ranks, that it gathers by itself, and that may hop.
  std::size_t longest_joined = 256 << 10;
  /// The longest block that hops to its rank through others, to spare links.
  std::size_t longest_hopping = 1 << 10;
  /// In place of `longest_packed`.
  std::size_t longest_packed_afar = 64 << 10;
  /// Bytes that a rail takes through the pipeline at a time.
  std::size_t rail_chunk = 512 << 10;

  /// A root and its readers work at the same time only if there are several pieces.
  std::size_t broadcast_chunk(std::size_t bytes) const { return std::clamp(bytes / 4, chunk / 4, chunk); }

  static constexpr Tuning choose(int ranks, const Hardware& hardware) {
    const std::size_t streamed = std::max<std::size_t>(hardware.last_cache / ranks, 8 << 20);
    const std::size_t claimed = hardware.slow_rewrites ? 4 << 10 : SIZE_MAX;
    // With too few cores each step costs a context switch per rank.
    if (hardware.oversubscribed) {
      return {.chunk = 512 << 10,
              .least_piece = 64 << 10,
              .longest_whole = 16 << 10,
              .least_streamed = streamed,
              .least_claimed = claimed};
    }
    // Two of the system's cores may be one physical core, and a few fill the way to memory.
    const int copy_threads = std::clamp(hardware.own_cores / 2, 1, 4);
    // A core's cache holds a chunk of the input, of the output and of two slots.
    const std::size_t chunk = std::clamp<std::size_t>(hardware.core_cache / 4, 64 << 10, 256 << 10);
    return {.chunk = chunk * copy_threads,
            .least_piece = 16 << 10,
            .longest_whole = (32UL << 10) / ranks,
            .least_streamed = streamed,
            .least_claimed = claimed,
            .copy_threads = copy_threads,
            .fan_in = ranks >= 32 ? 8 : 0};
  }
};

}  // namespace colligo::shm
