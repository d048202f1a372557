#pragma once

#include "transport/shm/layout.hpp"

namespace colligo::coll {

/// A combining tree that counts a step's posts and reduces their headers, so that a waiter polls one cache line instead
/// of one for each rank. The last child to arrive at a node carries the node's sum to the parent; no rank waits.
///
/// The tree is only an optimisation. A rank may stop between `post` and `climb`, so a waiter still checks the slot
/// headers themselves before it sleeps.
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
