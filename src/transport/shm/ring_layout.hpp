// The layout of the shared memory for messages, which all of a job's groups use. It starts zeroed. Rings shrink as
// ranks are added, so its size is roughly linear in the number of ranks on the host.
#pragma once

#include <bit>

#include "transport/shm/layout.hpp"

namespace colligo::shm {

/// Where other ranks wake one rank's threads.
struct Wakeups {
  alignas(apart) EventCount packets;  ///< Threads that wait for messages sleep here.
  /// Grows when one of the rank's groups fails. Added to with release, before `packets` is notified; loaded with
  /// acquire.
  std::atomic<std::uint32_t> failures;
  alignas(apart) EventCount progress_wanted;  ///< The progress thread sleeps here while requests are pending...
  alignas(apart) EventCount unparked;         ///< ...and here while none is.
};

/// One packet in a ring; see ring.hpp.
struct alignas(line) RingCell {
  std::atomic<std::uint32_t> sequence;  ///< Stored with release, after the rest and the payload; loaded with acquire.
  std::uint32_t extent;                 ///< The payload's length, and above `length_bits` its block's number or 0.
  std::array<std::uint64_t, 3> header;
  std::array<std::byte, 32> payload;

  static constexpr int length_bits = 24;
};

/// How much of a ring its reader has finished with. Both only grow. Stored with release; the writer acquires.
struct alignas(apart) RingCounters {
  std::atomic<std::uint64_t> cells_freed;
  std::atomic<std::uint64_t> bytes_freed;
  /// Set by the writer before its first packet. Polling an unused ring would commit a page for each pair of ranks.
  std::atomic<bool> used;  // Relaxed: the cell's sequence number publishes the packet.
};

class RingLayout {
 public:
  RingLayout(std::byte* start, int ranks) : start_(start), ranks_(ranks) {}

  std::size_t ring_capacity() const { return std::bit_floor(std::min<std::size_t>(512 << 10, (2 << 20) / ranks_)); }
  /// A ring is `ring_capacity()` bytes for payloads, then half that for its cells, and half that for its blocks.
  std::size_t ring_bytes() const { return 2 * ring_capacity(); }
  std::size_t ring_cells() const { return ring_capacity() / 2 / sizeof(RingCell); }
  std::size_t block_size() const { return std::min<std::size_t>(32 << 10, ring_capacity() / 4); }
  std::size_t ring_blocks() const { return ring_capacity() / 2 / block_size(); }
  static constexpr std::size_t max_ring_blocks = 8;
  std::size_t bytes() const { return rings_at() + ranks_ * ranks_ * ring_bytes(); }

  Wakeups& wakeups(int rank) const { return reinterpret_cast<Wakeups*>(start_)[rank]; }
  RingCounters& counters(int from, int to) const {
    return reinterpret_cast<RingCounters*>(start_ + counters_at())[to * ranks_ + from];
  }
  std::byte* ring(int from, int to) const { return start_ + rings_at() + (to * ranks_ + from) * ring_bytes(); }
  RingCell* cells(int from, int to) const { return reinterpret_cast<RingCell*>(ring(from, to) + ring_capacity()); }
  std::byte* blocks(int from, int to) const { return ring(from, to) + ring_capacity() * 3 / 2; }

 private:
  std::size_t counters_at() const { return ranks_ * sizeof(Wakeups); }
  std::size_t rings_at() const { return round_up(counters_at() + ranks_ * ranks_ * sizeof(RingCounters), page); }

  std::byte* start_;
  std::size_t ranks_;
};

static_assert(sizeof(RingCell) == line);

}  // namespace colligo::shm
