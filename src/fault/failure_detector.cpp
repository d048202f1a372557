#include "fault/failure_detector.hpp"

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
    while (place < ring_.size() && (losses_.contains(ring_[place]) || bypassed_.contains(ring_[place]))) ++place;
    if (place < ring_.size()) befriend(ring_[place]);
  }
}

/// A new neighbour may have been out of touch, so it hears all that still matters: bulletins first, as they came.
void Monitor::befriend(int rank) {
  if (losses_.contains(rank) || !neighbours_.insert(rank).second) return;
  letters_.push_back({rank, {}});
  for (const auto& [key, text] : bulletins_)
    letters_.push_back({rank, {.type = Notice::Type::bulletin, .key = key, .text = text}});
  for (const auto& [lost, what] : losses_) letters_.push_back({rank, loss_notice(lost, what)});
}

void Monitor::flood(const Notice& notice, int except) {
  for (const int neighbour : neighbours_) {
    if (neighbour != except) letters_.push_back({neighbour, notice});
  }
}

bool Monitor::note_loss(int rank, const Loss& what) {
  if (rank == rank_ || (what.fate == Fate::cut_off && hosts_[rank] == hosts_[rank_])) return false;
  if (const auto [known, fresh] = losses_.emplace(rank, what); !fresh) {
    // A dial that failed is a weaker witness than a link that closed. But a host that was cut off stays so: its
    // ranks may have gone on without this one before they ended.
    if (known->second.fate != Fate::unreachable || what.fate == Fate::unreachable) return false;
    known->second = what;
  }
  for (int other = 0; other < std::ssize(hosts_); ++other) {
    const bool along = what.fate == Fate::cut_off && hosts_[other] == hosts_[rank];
    if (along) losses_.emplace(other, what);
    if ((along || other == rank) && neighbours_.erase(other) > 0 && along) {
      letters_.push_back({other, loss_notice(other, what)});  // In case the way opens again.
    }
  }
  return true;
}

bool Monitor::note_bulletin(std::uint64_t key, const std::string& text) {
  if (!bulletins_.emplace(key, text).second) return false;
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
      if (notice.number <= static_cast<int>(Fate::present) || notice.number > static_cast<int>(Fate::cut_off)) return;
      // A neighbour that has given this host up tells it nothing more, so its own end would be misread.
      if (notice.rank == rank_ && neighbour != rank_ && notice.number == static_cast<int>(Fate::cut_off)) {
        return lose(neighbour, {Fate::cut_off, "is cut off: it has lost touch with this host"});
      }
      if (!note_loss(notice.rank, {static_cast<Fate>(notice.number), notice.text})) return;
      flood(notice, neighbour);
      return mend_links();
    case Notice::Type::bulletin:
      if (note_bulletin(notice.key, notice.text)) flood(notice, neighbour);
      return;
    case stage:
    case words: break;
    default: return;
  }

  if (notice.serial <= serials_[notice.rank]) return;
  serials_[notice.rank] = notice.serial;
  flood(notice, neighbour);
  if (notice.type == words) words_[notice.rank] = notice.text;
  if (notice.type == stage && mine != nullptr) mine->stages[notice.rank] = notice.number;
}

void Monitor::lose(int neighbour, const Loss& what) { hear(neighbour, loss_notice(neighbour, what)); }

void Monitor::join(std::uint64_t key, Membership membership) {
  const Membership& mine = groups_.insert_or_assign(key, std::move(membership)).first->second;
  if (const auto known = bulletins_.find(key); known != bulletins_.end()) mine.on_failure(known->second);
}

void Monitor::announce(std::uint64_t key, const std::string& text) {
  hear(rank_, {.type = Notice::Type::bulletin, .key = key, .text = text});
}

void Monitor::advance(std::uint64_t key, std::int64_t reached) {
  flood({.type = stage, .rank = rank_, .serial = ++serials_[rank_], .key = key, .number = reached}, rank_);
}

void Monitor::leave_words(const std::string& text) {
  if (std::exchange(words_[rank_], text) == text) return;
  flood({.type = words, .rank = rank_, .serial = ++serials_[rank_], .text = text}, rank_);
}

void Monitor::bypass(const std::set<int>& ranks) {
  bypassed_.insert(ranks.begin(), ranks.end());
  mend_links();
}

std::vector<Monitor::Letter> Monitor::take_letters() { return std::exchange(letters_, {}); }

}  // namespace colligo::health
