#pragma once

#include "transport/shm/layout.hpp"

namespace colligo::coll {

/// A tree that counts a step's posts and sums them up, so that a waiter watches one cache line instead of one for
/// each rank. Whoever completes a node carries its sum on to the parent; nobody waits on the way.
///
/// It only saves time. A rank may stop between its post and its climb, so a waiter still looks at the posts
/// themselves before it sleeps.
class TreeBarrier {
 public:
  TreeBarrier(const shm::Layout& layout, int ranks, int fan_in) : layout_(layout), ranks_(ranks), fan_in_(fan_in) {}

  /// Call after `rank` has posted `step`.
  void climb(int rank, std::uint32_t step) const;

  /// The sum of all posts of `step`, or null if it is not known yet.
  const shm::Summary* total(std::uint32_t step) const {
    const shm::TreeNode& top = layout_.tree(step)[0];
    return top.count.load(std::memory_order_acquire) == step ? &top.sum : nullptr;  // Pairs with the store in `climb`.
  }

 private:
  shm::Layout layout_;
  int ranks_;
  int fan_in_;
};

}  // namespace colligo::coll
