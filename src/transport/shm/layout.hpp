// The layout of a group's shared-memory segment. It starts zeroed, and takes memory only where it is touched. Step,
// post, slot and lane are defined in coll/shm/primitives.hpp.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bitset>
#include <cstddef>
#include <cstdint>

#include "util/bytes.hpp"
#include "util/fault_code.hpp"
#include "util/wait.hpp"

namespace colligo::shm {

inline constexpr int max_ranks = 1024;  // On one host.
inline constexpr int max_job_ranks = 32'768;
inline constexpr std::size_t line = 64;
inline constexpr std::size_t apart = 2 * line;  // Processors fetch lines in pairs.
inline constexpr std::size_t page = 4096;

/// Overwrites one byte in each cache line of `read`, which this rank has finished reading and no other rank reads; the
/// data is destroyed. This evicts the sender's copy of the lines. On Zen 3 and 4 the sender then refills the buffer
/// several times faster than if the lines were shared.
inline void take_line_ownership(ConstBytes read) {
  for (std::size_t at = 0; at < read.size(); at += line) const_cast<std::byte&>(read[at]) = {};
}

inline void prefetch_for_writing(const void* address) {
#if defined(__x86_64__)
  // The builtin emits `prefetchw` only with a compiler flag, though older processors treat it as a no-op.
  asm("prefetchw %0" ::"m"(*static_cast<const char*>(address)));
#else
  __builtin_prefetch(address, 1);
#endif
}

/// How far a member is with its shutdown. Once `closing`, it starts no more collectives and receives no more messages.
enum class Stage : std::uint32_t { open, closing, left };

struct SegmentHeader {
  /// One more than the local rank whose `Report` failed the group. Set once, with release; loaded with acquire.
  alignas(apart) std::atomic<int> reporter;
  alignas(apart) EventCount step_done;
  /// The job ranks of the members on this host, in the order used by the rank that created the segment. Never changes.
  alignas(apart) std::array<std::uint16_t, max_ranks> members;
};

struct Report {
  Fault fault;
  std::bitset<max_job_ranks> culprits{};
  std::array<char, 3500> text{};
};

struct alignas(page) RankControl {
  alignas(apart) std::atomic<Stage> stage;  ///< Stored with release, after the member's last post; loaded with acquire.
  Report report;
};

/// The slot headers of several ranks for one step, reduced to one value.
struct Summary {
  std::uint64_t digest;
  std::uint64_t count_checksum;
  std::uint64_t largest_aux;
  int proposals;
  bool differ;  ///< Whether any two of the digests differ.

  void add(const Summary& other) {
    count_checksum += other.count_checksum;
    largest_aux = std::max(largest_aux, other.largest_aux);
    proposals += other.proposals;
    differ = differ || other.differ || digest != other.digest;
  }
};

/// How a post's payload is laid out.
class PayloadLayout {
 public:
  PayloadLayout() = default;
  PayloadLayout(std::size_t stride, bool large) : bits_(static_cast<std::uint32_t>(stride << 2 | (large ? 2 : 0))) {}

  std::size_t stride() const { return bits_ >> 2; }
  /// Whether the lanes are in `Slot::large`. Otherwise they are inline, in `SlotHeader::small`.
  bool large() const { return (bits_ & 2) != 0; }
  bool proposal() const { return (bits_ & 1) != 0; }
  void propose() { bits_ |= 1; }

 private:
  std::uint32_t bits_ = 0;
};

/// What a rank publishes in one step. A payload that fits `small` arrives in the same cache line as the `step` flag.
struct alignas(line) SlotHeader {
  std::atomic<std::uint32_t> step;  ///< Stored with release, after the rest and the payload; loaded with acquire.
  PayloadLayout payload_layout;
  std::uint64_t digest;
  std::uint64_t count_checksum;
  std::uint64_t aux;
  std::array<std::byte, 32> small;

  Summary summary() const { return {digest, count_checksum, aux, payload_layout.proposal() ? 1 : 0, false}; }
};

struct alignas(apart) TreeNode {
  std::atomic<std::uint32_t> count;
  Summary sum;
};

struct alignas(page) Slot {
  static constexpr std::size_t capacity = 1 << 20;
  // Page-aligns `large`: copies are fastest when source and destination have the same offset in their pages.
  std::array<std::byte, page - sizeof(SlotHeader)> padding;
  SlotHeader post;
  std::array<std::byte, capacity> large;
};

class Layout {
 public:
  Layout(std::byte* start, int ranks) : start_(start), ranks_(ranks) {}

  /// A whole number of pages.
  std::size_t bytes() const { return tree_at() + round_up(2 * tree_nodes() * sizeof(TreeNode), page); }

  SegmentHeader& header() const { return *at<SegmentHeader>(0); }
  RankControl& member(int rank) const { return at<RankControl>(page)[rank]; }
  /// Each rank has two slots, for even and odd steps.
  Slot& slot(int rank, std::uint32_t step) const { return at<Slot>(slots_at())[2 * rank + static_cast<int>(step % 2)]; }
  /// There are two trees, for even and odd steps.
  TreeNode* tree(std::uint32_t step) const { return at<TreeNode>(tree_at()) + step % 2 * tree_nodes(); }

 private:
  template <class T>
  T* at(std::size_t offset) const {
    return reinterpret_cast<T*>(start_ + offset);
  }
  std::size_t slots_at() const { return page + ranks_ * sizeof(RankControl); }
  std::size_t tree_at() const { return slots_at() + 2 * ranks_ * sizeof(Slot); }
  std::size_t tree_nodes() const { return 2 * ranks_; }

  std::byte* start_;
  std::size_t ranks_;
};

static_assert(sizeof(SlotHeader) == line && sizeof(SegmentHeader) <= page);

}  // namespace colligo::shm
