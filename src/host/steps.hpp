#pragma once

#include "host/signature.hpp"
#include "host/turn.hpp"

namespace colligo::host {

/// Thrown, on every rank alike, by the first step of a call whose signatures do not agree.
struct Disagreement {};

/// The verbs that collectives are written in. In each step a rank fills lanes in a slot of its own, posts it,
/// awaits everyone else's post, and reads from their lanes.
///
/// Two slots per rank suffice: whoever has posted step t has finished reading step t - 1, so once `await` has
/// returned for t, the slot of t - 1 is free for t + 1. Used by one thread at a time.
class Steps {
 public:
  /// How a rank divides its slot during one call. `count` is the same on all ranks; `width` need not be.
  struct Lanes {
    int count = 1;
    std::size_t width = 0;
  };

  /// Ranks here are seats: places among the group's members on this host.
  explicit Steps(Turn& turn)
      : turn_(turn),
        link_(turn.link()),
        slots_(link_.layout().slots()),
        rank_(link_.seat(link_.rank())),
        size_(static_cast<int>(link_.locals().size())) {}

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// Starts a series of steps, the first of which compares `signature`. Peers can read `note` in each.
  void begin(Signature signature, Lanes lanes, std::uint64_t note = 0) {
    // After a step that failed, a slow peer may still be reading the slot that would be written next.
    if (link_.failed()) std::rethrow_exception(link_.error());
    signature_ = turn_.stand_in.take_or(signature);
    lanes_ = lanes.count;
    stride_ = lanes.width <= sizeof(Post::small) ? lanes.width : round_up(lanes.width, line);
    note_ = note;
    compared_ = false;
  }

  /// Where to write a lane of the next post.
  std::byte* outgoing(int lane) const { return lane_in(slot(rank_, step_ + 1), stride_, lane); }

  void post() {
    if (link_.failed()) std::rethrow_exception(link_.error());
    Post& mine = slot(rank_, ++step_).post;
    mine.stride = static_cast<std::uint32_t>(stride_);
    mine.digest = signature_.digest;
    mine.balance = signature_.balance;
    mine.note = note_;
    mine.step.store(step_, std::memory_order_release);  // Pairs with the load in `has_posted`.
  }

  /// Waits until all ranks have posted this step.
  void await();

  /// A lane of the step last awaited.
  const std::byte* incoming(int rank, int lane) const {
    Slot& theirs = slot(rank, step_);
    return lane_in(theirs, theirs.post.stride, lane);
  }

  std::uint64_t note(int rank) const { return rank == rank_ ? note_ : slot(rank, step_).post.note; }

 private:
  Slot& slot(int rank, std::uint32_t step) const { return slots_[2 * rank + static_cast<int>(step % 2)]; }

  std::byte* lane_in(Slot& slot, std::size_t stride, int lane) const {
    return (lanes_ * stride <= sizeof(Post::small) ? slot.post.small.data() : slot.large.data()) + lane * stride;
  }

  bool has_posted(int rank) const {
    return rank == rank_ || slot(rank, step_).post.step.load(std::memory_order_acquire) == step_;
  }

  Duration patience();
  void compare();

  Turn& turn_;
  Link& link_;
  Slot* slots_;
  int rank_;
  int size_;
  std::uint32_t step_ = 0;  // Wraps, which is harmless: ranks are never more than a step apart.

  Signature signature_;
  std::size_t lanes_ = 0;
  std::size_t stride_ = 0;
  std::uint64_t note_ = 0;
  bool compared_ = false;
};

}  // namespace colligo::host
