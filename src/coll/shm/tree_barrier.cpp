#include "coll/shm/tree_barrier.hpp"

namespace colligo::coll {

// Node 0 holds the total, and its `count` is the number of the last complete step. The levels follow it in memory,
// lowest first; the children of the lowest level are the slot headers. Even and odd steps have a tree each, which
// suffices because no rank climbs for step t + 2 before all have finished with step t.
void TreeBarrier::climb(int rank, std::uint32_t step) const {
  shm::TreeNode* const top = layout_.tree(step);
  shm::TreeNode* below = nullptr;
  shm::TreeNode* level = top + 1;
  for (int child = rank, children = ranks_;; child /= fan_in_) {
    const int first = child - child % fan_in_;
    const int end = std::min(first + fan_in_, children);
    shm::TreeNode& node = level[child / fan_in_];
    // Each child releases what it wrote, and the last acquires it all.
    if (static_cast<int>(node.count.fetch_add(1, std::memory_order_acq_rel)) + 1 < end - first) return;
    node.count.store(0, std::memory_order_relaxed);

    const auto sum_of = [&](int at) {
      return below != nullptr ? below[at].sum : layout_.slot(at, step).post.summary();
    };
    shm::Summary sum = sum_of(first);
    for (int at = first + 1; at < end; ++at) sum.add(sum_of(at));
    if (children <= fan_in_) {
      top->sum = sum;
      return top->count.store(step, std::memory_order_release);  // Pairs with the load in `total`.
    }
    node.sum = sum;
    children = (children + fan_in_ - 1) / fan_in_;
    below = std::exchange(level, level + children);
  }
}

}  // namespace colligo::coll
