#pragma once

#include <optional>

#include "coll/op_monitor.hpp"
#include "coll/shm/tree_barrier.hpp"
#include "coll/signature.hpp"

namespace colligo::coll {

/// Thrown, on every rank alike, by the first step of a call whose signatures do not agree.
struct Disagreement {};

/// The primitives from which shared-memory collectives are built. Used by one thread at a time.
///
/// A *slot* is a shared buffer, with a header, that one rank writes and its peers read. A call divides the slot into
/// equal *lanes*. In one *step*, every rank fills its lanes, *posts* the slot by storing the step's number in the
/// header, awaits all other posts, and reads its peers' lanes. For example, an all_to_all among 4 ranks uses 3 lanes,
/// one for each peer; with lanes of 64 KiB, blocks of 256 KiB take 4 steps.
///
/// Each rank alternates between two slots. Two suffice: a rank that has posted step t has finished reading step t - 1,
/// so once `await` has returned for t, the slot of t - 1 is free for t + 1.
///
/// With exactly two ranks, the slots' payload buffers swap owners after each step. Each rank then writes to the buffer
/// that it has just read, which is still in its cache. So `outgoing(i)` may be the same memory as `incoming(peer, i)`,
/// and must be written only after that has been read.
class ShmPrimitives {
 public:
  /// How a rank divides its slot during one call. `count` is the same on all ranks; `width` need not be.
  struct Lanes {
    int count = 1;
    std::size_t width = 0;
  };

  /// All ranks in this class are local ranks: indices among the group's members on this host.
  explicit ShmPrimitives(OpMonitor& op_monitor)
      : op_monitor_(op_monitor),
        comm_state_(op_monitor.comm_state()),
        layout_(comm_state_.layout()),
        rank_(comm_state_.local_rank(comm_state_.rank())),
        size_(static_cast<int>(comm_state_.locals().size())),
        held_(size_ == 2 ? &layout_.slot(rank_, 0) : nullptr) {}

  int rank() const { return rank_; }
  int size() const { return size_; }
  const fault::CommState& comm_state() const { return comm_state_; }

  /// `(rank() + distance) % size()`. Visiting peers in this order spreads the readers over the slots.
  int after(int distance) const { return rank_ + distance - (rank_ + distance < size_ ? 0 : size_); }
  /// The lane of `peer`'s slot that is addressed to this rank. A rank's lane i is for its `after(i + 1)`.
  int lane_from(int peer) const { return rank_ - peer - 1 + (rank_ > peer ? 0 : size_); }

  /// Makes later steps use a `TreeBarrier`. All ranks must call this between the same two steps.
  void use_tree(int fan_in) { tree_.emplace(layout_, size_, fan_in); }

  /// Prefetches the next slot header for writing, so that the cache miss overlaps with setting up the call.
  void expect_post() const { shm::prefetch_for_writing(&layout_.slot(rank_, step_ + 1).post); }

  /// Starts a series of steps, the first of which compares `signature`. Peers can read `aux` in each.
  void begin(Signature signature, Lanes lanes, std::uint64_t aux = 0) {
    // Check for a failure before the slot is written: after a failed step, a slow peer may still be reading it. Also,
    // what this rank has read from a peer's zero-copy buffer is valid only if that peer had not failed by then. The
    // fence orders those reads before the check, and pairs with the one with which `CommState::report` notifies the
    // waiters.
    std::atomic_thread_fence(std::memory_order_acquire);
    if (comm_state_.failed()) std::rethrow_exception(comm_state_.error());
    signature_ = op_monitor_.signature_override.take_or(signature);
    const std::size_t stride =
        lanes.width <= sizeof(shm::SlotHeader::small) ? lanes.width : round_up(lanes.width, shm::line);
    lanes_ = lanes.count;
    payload_layout_ = {stride, lanes_ * stride > sizeof(shm::SlotHeader::small)};
    aux_ = aux;
    compared_ = false;
  }

  /// Where to write a lane of the next post.
  std::byte* outgoing(int lane) const { return lane_in(layout_.slot(rank_, step_ + 1), payload_layout_, lane); }

  void post() {
    if (comm_state_.failed()) std::rethrow_exception(comm_state_.error());
    shm::SlotHeader& mine = layout_.slot(rank_, ++step_).post;
    mine.payload_layout = payload_layout_;
    mine.digest = signature_.digest;
    mine.count_checksum = signature_.count_checksum;
    mine.aux = aux_;
    mine.step.store(step_, std::memory_order_release);  // Pairs with the load in `has_posted`.
    if (tree_) tree_->climb(rank_, step_);
  }

  /// Waits until all ranks have posted this step.
  void await();

  /// A barrier: one step with no payload, which compares `signature`.
  void meet(Signature signature, std::uint64_t aux = 0) {
    begin(signature, {}, aux);
    post();
    await();
  }

  /// Posts and awaits a first step that is marked as a zero-copy proposal. Returns whether all ranks proposed. If not,
  /// the caller must `begin` the usual algorithm; ranks that did not propose repeat their first step inside `await`.
  /// With two ranks a proposal must fit `SlotHeader::small`, since a step with a proposal does not swap slots.
  bool propose();

  /// Where to read a lane that `peer` posted in the step last awaited.
  const std::byte* incoming(int peer, int lane) const {
    shm::Slot& theirs = layout_.slot(peer, step_);
    return lane_in(theirs, theirs.post.payload_layout, lane);
  }

  std::uint64_t aux(int rank) const { return rank == rank_ ? aux_ : header_of(rank).aux; }
  std::uint64_t largest_aux() const { return largest_aux_; }

 private:
  const shm::SlotHeader& header_of(int peer) const { return layout_.slot(peer, step_).post; }

  std::byte* lane_in(shm::Slot& slot, shm::PayloadLayout payload_layout, int lane) const {
    std::byte* first =
        payload_layout.large() ? (held_ != nullptr ? *held_ : slot).large.data() : slot.post.small.data();
    return first + payload_layout.stride() * lane;
  }

  bool has_posted(int rank) const {
    return rank == rank_ || header_of(rank).step.load(std::memory_order_acquire) == step_;
  }

  const shm::Summary* await_posts();
  Duration time_left();
  void swap_slots();
  void prefetch_next_slot() const;
  shm::Summary reduce_headers() const;
  void repeat();

  OpMonitor& op_monitor_;
  fault::CommState& comm_state_;
  shm::Layout layout_;
  int rank_;
  int size_;
  shm::Slot* held_;  // With two ranks, the slot whose payload buffer this rank now owns. Otherwise null.
  std::optional<TreeBarrier> tree_;
  std::uint32_t step_ = 0;  // Wraps, which is harmless: ranks are never more than a step apart.

  Signature signature_;
  shm::PayloadLayout payload_layout_;
  std::uint64_t aux_ = 0;
  std::size_t lanes_ = 0;
  bool compared_ = false;
  std::uint64_t largest_aux_ = 0;  // From the first step after `begin`, as is `proposals_`.
  int proposals_ = 0;
};

}  // namespace colligo::coll
