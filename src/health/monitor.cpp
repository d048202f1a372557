#include "health/monitor.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace colligo::health {
namespace {

using enum Notice::Type;

Notice loss_notice(int rank, const Loss& what) {
  return {.type = loss, .rank = rank, .number = static_cast<int>(what.fate), .text = what.reason};
}

}  // namespace

Monitor::Monitor(int rank, std::vector<int> hosts) : rank_(rank), hosts_(std::move(hosts)), ring_(hosts_.size()) {
  std::iota(ring_.begin(), ring_.end(), 0);
  std::ranges::stable_sort(ring_, {}, [&](int member) { return hosts_[member]; });
  std::rotate(ring_.begin(), std::ranges::find(ring_, rank_), ring_.end());
  mend_links();
}

void Monitor::mend_links() {
  const auto far = static_cast<std::size_t>(std::ceil(std::sqrt(ring_.size())));
  for (std::size_t place : {std::size_t{1}, far}) {
    while (place < ring_.size() && losses_.contains(ring_[place])) ++place;
    if (place < ring_.size()) befriend(ring_[place]);
  }
}

/// A new neighbour may have been out of touch, so it hears all that still matters: failures first, as they came.
void Monitor::befriend(int rank) {
  if (losses_.contains(rank) || !neighbours_.insert(rank).second) return;
  letters_.push_back({rank, {}});
  for (const auto& [key, text] : failures_) letters_.push_back({rank, {.type = failure, .key = key, .text = text}});
  for (const auto& [lost, what] : losses_) letters_.push_back({rank, loss_notice(lost, what)});
}

void Monitor::flood(const Notice& notice, int except) {
  for (const int neighbour : neighbours_) {
    if (neighbour != except) letters_.push_back({neighbour, notice});
  }
}

bool Monitor::note_loss(int rank, const Loss& what) {
  if (rank == rank_ || (what.fate == Fate::cut_off && hosts_[rank] == hosts_[rank_])) return false;
  if (!losses_.emplace(rank, what).second) return false;
  neighbours_.erase(rank);
  for (int other = 0; what.fate == Fate::cut_off && other < std::ssize(hosts_); ++other) {
    if (hosts_[other] == hosts_[rank] && losses_.emplace(other, what).second) neighbours_.erase(other);
  }
  return true;
}

bool Monitor::note_failure(std::uint64_t key, const std::string& text) {
  if (!failures_.emplace(key, text).second) return false;
  if (const auto group = groups_.find(key); group != groups_.end()) group->second.on_failure(text);
  return true;
}

void Monitor::hear(int neighbour, const Notice& notice) {
  if (notice.rank < 0 || notice.rank >= std::ssize(hosts_)) return;
  const auto group = groups_.find(notice.key);
  Membership* const mine = group == groups_.end() ? nullptr : &group->second;
  switch (notice.type) {
    case hello: return befriend(neighbour);
    case loss:
      if (!note_loss(notice.rank, {static_cast<Fate>(notice.number), notice.text})) return;
      flood(notice, neighbour);
      return mend_links();
    case failure:
      if (note_failure(notice.key, notice.text)) flood(notice, neighbour);
      return;
    case answer:
      if (notice.inquirer == rank_ && mine != nullptr) mine->answers[notice.rank] = notice.number;
      if (const auto way = ways_back_.find(notice.inquirer); way != ways_back_.end()) {
        letters_.push_back({way->second, notice});
      }
      return;
    case stage:
    case inquiry: break;
  }

  if (notice.serial <= serials_[notice.rank]) return;
  serials_[notice.rank] = notice.serial;
  flood(notice, neighbour);
  if (notice.type == inquiry) ways_back_[notice.rank] = neighbour;
  if (mine == nullptr) return;
  if (notice.type == stage) {
    mine->stages[notice.rank] = notice.number;
  } else {
    mine->inquired = true;
    letters_.push_back({neighbour, {answer, rank_, notice.rank, 0, notice.key, mine->calls_begun()}});
  }
}

void Monitor::lose(int neighbour, const Loss& what) { hear(neighbour, loss_notice(neighbour, what)); }

void Monitor::join(std::uint64_t key, Membership membership) {
  const Membership& mine = groups_.insert_or_assign(key, std::move(membership)).first->second;
  if (const auto known = failures_.find(key); known != failures_.end()) mine.on_failure(known->second);
}

void Monitor::fail(std::uint64_t key, const std::string& text) {
  hear(rank_, {.type = failure, .key = key, .text = text});
}

void Monitor::advance(std::uint64_t key, std::int64_t reached) {
  flood({.type = stage, .rank = rank_, .serial = ++serials_[rank_], .key = key, .number = reached}, rank_);
}

void Monitor::inquire(std::uint64_t key) {
  flood({.type = inquiry, .rank = rank_, .serial = ++serials_[rank_], .key = key}, rank_);
}

std::vector<Monitor::Letter> Monitor::take_letters() { return std::exchange(letters_, {}); }

}  // namespace colligo::health
