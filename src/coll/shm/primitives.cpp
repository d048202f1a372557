#include "coll/shm/primitives.hpp"

namespace colligo::host {

void Steps::await() {
  const Summary* total = await_posts();
  if (held_ != nullptr) trade();
  reclaim();
  if (std::exchange(compared_, true)) return;

  const Summary sum = total != nullptr ? *total : survey();
  if (sum.differ || sum.balance != 0) throw Disagreement{};
  largest_note_ = sum.largest_note;
  proposals_ = sum.proposals;
  if (proposals_ > 0 && !form_.proposal()) repeat();
}

bool Steps::propose() {
  form_.propose();
  post();
  await();
  return proposals_ == size_;
}

/// Returns their sum, if the tree gave it.
inline const Summary* Steps::await_posts() {
  const Summary* total = nullptr;
  int next = 0;
  const auto all_posted = [&] {
    if (tally_) return (total = tally_->total(step_)) != nullptr;
    while (next < size_ && has_posted(next)) ++next;
    return next == size_;
  };
  Bell& bell = layout_.commons().steps;
  if (!all_posted()) wait_until(bell, link_.pace(), all_posted, [this] { return patience(); });
  // Ringing only now wakes nobody who could not proceed. The last rank to post gets here without sleeping.
  bell.ring();
  return total;
}

/// Zero once all have posted.
Duration Steps::patience() {
  // Look for trouble first and at the posts second: what a rank posted before it went must not be held against it.
  const Turn::Outlook outlook = turn_.outlook();
  std::vector<int> gone;
  std::vector<int> missing;
  for (const int rank : link_.locals()) {
    if (rank != link_.rank() && turn_.gone(rank)) gone.push_back(rank);
  }
  for (const int rank : link_.locals()) {
    if (!has_posted(link_.seat(rank))) missing.push_back(rank);
  }
  return missing.empty() ? Duration::zero() : turn_.judge(outlook, std::move(gone), missing);
}

inline void Steps::trade() {
  const Form mine = form_;
  const Form theirs = post_of(1 - rank_).form;
  if ((mine.large() || theirs.large()) && !mine.proposal() && !theirs.proposal()) {
    held_ = &layout_.slot(held_ == &layout_.slot(0, 0) ? 1 : 0, 0);
  }
}

/// Everyone has finished with the next post's lines, so the first few can be taken back from their caches meanwhile.
inline void Steps::reclaim() const {
  constexpr std::size_t most = 2048;
  if (!form_.large()) return;
  const std::byte* const first = outgoing(0);
  for (std::size_t at = 0; at < std::min(most, lanes_ * form_.stride()); at += line) prefetch_for_writing(first + at);
}

inline Summary Steps::survey() const {
  Summary sum = {signature_.digest, signature_.balance, note_, form_.proposal() ? 1 : 0, false};
  for (int distance = 1; distance < size_; ++distance) sum.add(post_of(after(distance)).summary());
  return sum;
}

/// Some ranks posted a proposal in place of their payload. Everyone starts over.
void Steps::repeat() {
  put(outgoing(0), {lane_in(layout_.slot(rank_, step_), form_, 0), lanes_ * form_.stride()});
  compared_ = false;
  post();
  await();
}

}  // namespace colligo::host
