#include "host/steps.hpp"

namespace colligo::host {
namespace {

void prefetch_for_writing(const Post& post) {
#if defined(__x86_64__)
  asm("prefetchw %0" ::"m"(post));  // The builtin needs a flag for that, though older processors just skip it.
#else
  __builtin_prefetch(&post, 1);
#endif
}

}  // namespace

void Steps::await() {
  int next = 0;
  const auto all_posted = [&] {
    while (next < size_ && has_posted(next)) ++next;
    return next == size_;
  };
  Bell& bell = link_.layout().commons().steps;
  if (!all_posted()) wait_until(bell, link_.pace(), all_posted, [this] { return patience(); });
  // Ringing only now wakes nobody who could not proceed. The last rank to post gets here without sleeping.
  bell.ring();
  // Everyone has finished with the next post's line, so it can be taken back from their caches meanwhile.
  prefetch_for_writing(slot(rank_, step_ + 1).post);
  if (!compared_) compare();
}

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

void Steps::compare() {
  compared_ = true;
  std::uint64_t difference = 0;
  std::uint64_t balance = signature_.balance;
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_) continue;
    const Post& theirs = slot(rank, step_).post;
    difference |= theirs.digest ^ signature_.digest;
    balance += theirs.balance;
  }
  if (difference != 0 || balance != 0) throw Disagreement{};
}

}  // namespace colligo::host
