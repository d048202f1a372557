#include "coll/shm/primitives.hpp"

namespace colligo::coll {

void ShmPrimitives::await() {
  const shm::Summary* total = await_posts();
  if (held_ != nullptr) swap_slots();
  prefetch_next_slot();
  if (std::exchange(compared_, true)) return;

  const shm::Summary sum = total != nullptr ? *total : reduce_headers();
  if (sum.differ || sum.count_checksum != 0) throw Disagreement{};
  largest_aux_ = sum.largest_aux;
  proposals_ = sum.proposals;
  if (proposals_ > 0 && !payload_layout_.proposal()) repeat();
}

bool ShmPrimitives::propose() {
  payload_layout_.propose();
  post();
  await();
  return proposals_ == size_;
}

/// Waits until all ranks have posted. Returns the reduced headers if the tree supplied them, and otherwise null.
inline const shm::Summary* ShmPrimitives::await_posts() {
  const shm::Summary* total = nullptr;
  int next = 0;
  const auto all_posted = [&] {
    if (tree_) return (total = tree_->total(step_)) != nullptr;
    while (next < size_ && has_posted(next)) ++next;
    return next == size_;
  };
  EventCount& wakeup = layout_.header().step_done;
  if (!all_posted()) wait_until(wakeup, comm_state_.spin_policy(), all_posted, [this] { return time_left(); });
  // Notify only once the step is complete, so that no rank wakes in vain. The last rank to post gets here without
  // sleeping, so some rank always notifies.
  wakeup.notify();
  return total;
}

/// Returns how long to sleep, or zero once all ranks have posted. Throws if the call has failed.
Duration ShmPrimitives::time_left() {
  // Check for failures first and for posts second, so that a rank that posted and then exited does not fail the step.
  const OpMonitor::Outlook outlook = op_monitor_.outlook();
  std::vector<int> gone;
  std::vector<int> missing;
  for (const int rank : comm_state_.locals()) {
    if (rank != comm_state_.rank() && op_monitor_.gone(rank)) gone.push_back(rank);
  }
  for (const int rank : comm_state_.locals()) {
    if (!has_posted(comm_state_.local_rank(rank))) missing.push_back(rank);
  }
  op_monitor_.note_step(step_);
  return missing.empty() ? Duration::zero() : op_monitor_.judge(outlook, std::move(gone), missing);
}

inline void ShmPrimitives::swap_slots() {
  const shm::PayloadLayout mine = payload_layout_;
  const shm::PayloadLayout theirs = header_of(1 - rank_).payload_layout;
  if ((mine.large() || theirs.large()) && !mine.proposal() && !theirs.proposal()) {
    held_ = &layout_.slot(held_ == &layout_.slot(0, 0) ? 1 : 0, 0);
  }
}

/// Prefetches the first lines of the next outgoing slot for writing. All peers have finished reading them by now.
inline void ShmPrimitives::prefetch_next_slot() const {
  constexpr std::size_t most = 2048;
  if (!payload_layout_.large()) return;
  const std::byte* const first = outgoing(0);
  for (std::size_t at = 0; at < std::min(most, lanes_ * payload_layout_.stride()); at += shm::line)
    shm::prefetch_for_writing(first + at);
}

inline shm::Summary ShmPrimitives::reduce_headers() const {
  shm::Summary sum = {signature_.digest, signature_.count_checksum, aux_, payload_layout_.proposal() ? 1 : 0, false};
  for (int distance = 1; distance < size_; ++distance) sum.add(header_of(after(distance)).summary());
  return sum;
}

/// Posts the first step again, with the same payload, because some ranks posted a zero-copy proposal in place of
/// theirs.
void ShmPrimitives::repeat() {
  put(outgoing(0), {lane_in(layout_.slot(rank_, step_), payload_layout_, 0), lanes_ * payload_layout_.stride()});
  compared_ = false;
  post();
  await();
}

}  // namespace colligo::coll
