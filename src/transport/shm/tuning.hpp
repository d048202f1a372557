#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace colligo::shm {

/// The hardware available to the job's ranks on a host. Each value is the minimum over those ranks, so all of them
/// choose the same `Tuning`.
struct Hardware {
  bool oversubscribed = false;  ///< More ranks than cores.
  int own_cores = 1;            ///< Cores that no other rank may run on.
  std::size_t core_cache = 512 << 10;
  std::size_t last_cache = 32 << 20;
  /// Whether overwriting lines that another core has only read is many times slower than a plain copy.
  bool slow_rewrites = false;
  /// Whether it is an AMD processor. Its `memcpy` between cores is faster than `process_vm_readv` at every size, and is
  /// at its fastest on long pieces that have not been prefetched.
  bool is_amd = false;
};

/// Thresholds at which algorithms switch, with lengths in bytes. All ranks of a group must use the same values. None of
/// them changes any result.
struct Tuning {
  /// Bytes that a rank posts in one step, over all lanes. Small enough to still be in cache when its peers read them.
  std::size_t chunk;
  /// The minimum width of a lane, which overrides `chunk`. Below it the extra steps cost more than the cache misses.
  std::size_t least_piece;
  /// The longest vector that every rank reduces whole. A longer one is reduced in slices, one for each rank.
  std::size_t longest_whole;
  /// The shortest piece into which a broadcast is cut, unless a lane is narrower. With two ranks a step is
  /// cheap, so small pieces pay.
  std::size_t least_broadcast_piece = 128 << 10;
  /// The shortest allocated buffer that peers access directly. Zero-copy costs a second step.
  std::size_t least_zero_copy = 16 << 10;
  /// The shortest message that its receiver may read straight from the sender's memory. While the data fits a core's
  /// cache, two copies are faster than the system call. `choose` lowers this when ranks outnumber cores, where each
  /// copy waits for a context switch.
  std::size_t least_single_copy = 2 << 20;
  /// The shortest packet into which a message to a local rank is cut, unless its ring's blocks are shorter.
  std::size_t least_fragment = 8 << 10;
  /// The most bytes of a ring that a sender prefetches for its next message.
  std::size_t most_prefetched = 16 << 10;
  /// The shortest output that is written with non-temporal stores, because it would only flush the caches.
  std::size_t least_streamed = SIZE_MAX;
  /// The shortest lane or packet payload on which its only reader calls `take_line_ownership`.
  std::size_t least_owned = SIZE_MAX;
  /// The longest coalesced call that is packed with its neighbours: copying it twice must beat the step that it saves.
  std::size_t longest_packed = 4 << 10;

  /// Up to `copy_threads` threads of a rank copy and reduce in a call of at least `least_for_threads` bytes. Each
  /// thread takes at least `least_share` bytes at a time.
  int copy_threads = 1;
  std::size_t least_for_threads = 4 << 20;
  std::size_t least_share = 64 << 10;

  /// The children of each node in the `TreeBarrier`. With 0 there is no tree, and each rank polls every peer's header.
  int fan_in = 0;

  // Across hosts. These never depend on a host's own ranks or cores.

  /// The longest vector that is reduced or broadcast as the payload of the `SignatureExchange`.
  std::size_t longest_carried = 32 << 10;
  /// The largest all_gather, summed over all ranks, that is sent as the payload of the `SignatureExchange`. Also the
  /// limit on block length times ranks for Bruck's algorithm.
  std::size_t longest_joined = 256 << 10;
  /// The longest block that is sent by Bruck's algorithm, which needs fewer connections than direct sends.
  std::size_t longest_hopping = 1 << 10;
  /// Replaces `longest_packed` for a group that spans hosts.
  std::size_t longest_packed_across_hosts = 64 << 10;
  /// Bytes that each rail (see `Topology`) carries in one chunk of the pipeline.
  std::size_t rail_chunk = 512 << 10;

  /// Aims for four pieces in a broadcast, so that the root's writes overlap with the other ranks' reads.
  std::size_t broadcast_piece(std::size_t bytes) const {
    constexpr std::size_t cache_line = 64;
    return std::max(bytes / 4 / cache_line * cache_line, least_broadcast_piece);
  }

  static constexpr Tuning choose(int ranks, const Hardware& hardware) {
    Tuning tuning = hardware.oversubscribed ? for_shared_cores() : for_own_cores(ranks, hardware);
    tuning.least_streamed = std::max<std::size_t>(hardware.last_cache / ranks, 8 << 20);
    if (hardware.slow_rewrites) tuning.least_owned = 4 << 10;
    if (hardware.is_amd) {
      tuning.least_single_copy = SIZE_MAX;
      tuning.least_fragment = 16 << 10;
      tuning.most_prefetched = 0;
    }
    return tuning;
  }

 private:
  /// With too few cores each step costs a context switch per rank, so steps are few and long.
  static constexpr Tuning for_shared_cores() {
    return {.chunk = 512 << 10, .least_piece = 64 << 10, .longest_whole = 16 << 10, .least_single_copy = 64 << 10};
  }

  static constexpr Tuning for_own_cores(int ranks, const Hardware& hardware) {
    // Two logical cores may share a physical one, and a few threads saturate the memory bandwidth.
    const int copy_threads = std::clamp(hardware.own_cores / 2, 1, 4);
    // A core's cache must hold four chunks: one each of the input, the output and two slots.
    const std::size_t chunk = std::clamp<std::size_t>(hardware.core_cache / 4, 64 << 10, 256 << 10);
    return {.chunk = chunk * copy_threads,
            .least_piece = 16 << 10,
            .longest_whole = (32UL << 10) / ranks,
            .least_broadcast_piece = ranks == 2 ? 8 << 10 : chunk * copy_threads / 4,
            .copy_threads = copy_threads,
            .fan_in = ranks >= 32 ? 8 : 0};
  }
};

}  // namespace colligo::shm
