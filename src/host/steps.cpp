#include "host/steps.hpp"

#include <fmt/core.h>

namespace colligo::host {

std::string Steps::subject() const { return calls_ == 0 ? "while forming" : fmt::format("call {}", calls_); }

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
  if (!compared_) compare();
}

Duration Steps::patience() {
  if (!deadline_) deadline_.emplace(timeout_);

  // Look for trouble first and at the posts second: what a rank posted before it went must not be held against it.
  const bool failed = link_.failed();
  const bool expired = deadline_->passed();
  std::vector<int> gone;
  std::vector<int> missing;
  for (int rank = 0; rank < size_; ++rank) {
    if (rank != rank_ && link_.gone(rank)) gone.push_back(rank);
  }
  for (int rank = 0; rank < size_; ++rank) {
    if (!has_posted(rank)) missing.push_back(rank);
  }
  if (missing.empty()) return Duration::zero();

  if (failed) std::rethrow_exception(link_.error());
  if (!gone.empty() || expired) {
    const std::string what = calls_ == 0 ? subject() : fmt::format("{} ({})", subject(), name(kind_));
    link_.fail(gone.empty() ? link_.late(what, missing, timeout_) : link_.lost(what, gone));
  }
  if (watch) watch();
  link_.check_interrupt();
  return std::max(deadline_->left(), Duration(1));
}

void Steps::compare() {
  compared_ = true;
  std::uint64_t difference = 0;
  std::uint64_t balance = signature_.balance;
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_) continue;
    const Post& theirs = slot(rank, turn_).post;
    difference |= theirs.digest ^ signature_.digest;
    balance += theirs.balance;
  }
  if (difference != 0 || balance != 0) throw Disagreement{};
}

}  // namespace colligo::host
