#include "fault/failure_detector.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace colligo::fault {
namespace {

using enum GossipMessage::Type;

GossipMessage loss_gossip(int rank, const Loss& what) {
  const int error = what.error.category() == std::generic_category() ? what.error.value() : 0;
  return {.type = loss, .rank = rank, .number = static_cast<int>(what.peer_state), .text = what.reason, .error = error};
}

Loss loss_in(const GossipMessage& gossip) {
  return {static_cast<transport::PeerState>(gossip.number), gossip.text, {gossip.error, std::generic_category()}};
}

}  // namespace

FailureDetector::FailureDetector(int rank, std::vector<int> hosts)
    : rank_(rank), hosts_(std::move(hosts)), ring_(hosts_.size()) {
  std::iota(ring_.begin(), ring_.end(), 0);
  std::ranges::stable_sort(ring_, {}, [&](int member) { return hosts_[member]; });
  std::rotate(ring_.begin(), std::ranges::find(ring_, rank_), ring_.end());
  reconnect_neighbours();
}

/// Connects to the ranks 1 and sqrt(n) places ahead in the ring, skipping any that are lost or bypassed.
void FailureDetector::reconnect_neighbours() {
  const auto far = static_cast<std::size_t>(std::ceil(std::sqrt(ring_.size())));
  for (std::size_t place : {std::size_t{1}, far}) {
    while (place < ring_.size() && (losses_.contains(ring_[place]) || bypassed_.contains(ring_[place]))) ++place;
    if (place < ring_.size()) add_neighbour(ring_[place]);
  }
}

/// Adds `rank` as a neighbour, and sends it all known bulletins and losses, which it may have missed. Bulletins go
/// first, so that it learns of a failure before the exits that the failure caused.
void FailureDetector::add_neighbour(int rank) {
  if (losses_.contains(rank) || !neighbours_.insert(rank).second) return;
  outgoing_.push_back({rank, {}});
  for (const auto& [key, text] : bulletins_)
    outgoing_.push_back({rank, {.type = GossipMessage::Type::bulletin, .key = key, .text = text}});
  for (const auto& [lost, what] : losses_) outgoing_.push_back({rank, loss_gossip(lost, what)});
}

void FailureDetector::flood(const GossipMessage& gossip, int except) {
  for (const int neighbour : neighbours_) {
    if (neighbour != except) outgoing_.push_back({neighbour, gossip});
  }
}

bool FailureDetector::note_loss(int rank, const Loss& what) {
  if (rank == rank_ || (what.peer_state == transport::PeerState::cut_off && hosts_[rank] == hosts_[rank_]))
    return false;
  if (const auto [known, fresh] = losses_.emplace(rank, what); !fresh) {
    // Only `unreachable` may be overwritten, since a failed connect is weaker evidence than a closed connection. In
    // particular `cut_off` is final: that host's ranks may have continued without this one before they ended.
    if (known->second.peer_state != transport::PeerState::unreachable ||
        what.peer_state == transport::PeerState::unreachable)
      return false;
    known->second = what;
  }
  for (int other = 0; other < std::ssize(hosts_); ++other) {
    const bool along = what.peer_state == transport::PeerState::cut_off && hosts_[other] == hosts_[rank];
    if (along) losses_.emplace(other, what);
    if ((along || other == rank) && neighbours_.erase(other) > 0 && along) {
      outgoing_.push_back({other, loss_gossip(other, what)});  // Delivered if the partition heals.
    }
  }
  return true;
}

bool FailureDetector::note_bulletin(std::uint64_t key, const std::string& text) {
  if (!bulletins_.emplace(key, text).second) return false;
  if (const auto group = groups_.find(key); group != groups_.end()) group->second.on_failure(text);
  return true;
}

void FailureDetector::hear(int neighbour, const GossipMessage& gossip) {
  if (gossip.rank < 0 || gossip.rank >= std::ssize(hosts_)) return;
  const auto group = groups_.find(gossip.key);
  Membership* const mine = group == groups_.end() ? nullptr : &group->second;
  switch (gossip.type) {
    case hello: return add_neighbour(neighbour);
    case loss:
      if (gossip.number <= static_cast<int>(transport::PeerState::present) ||
          gossip.number > static_cast<int>(transport::PeerState::cut_off))
        return;
      // The neighbour has declared this host cut off, and will send nothing more. Mark it as cut off too; otherwise its
      // later exit would be taken for a death.
      if (gossip.rank == rank_ && neighbour != rank_ &&
          gossip.number == static_cast<int>(transport::PeerState::cut_off)) {
        return lose(neighbour, {transport::PeerState::cut_off, "is cut off: it has lost touch with this host"});
      }
      if (!note_loss(gossip.rank, loss_in(gossip))) return;
      flood(gossip, neighbour);
      return reconnect_neighbours();
    case GossipMessage::Type::bulletin:
      if (note_bulletin(gossip.key, gossip.text)) flood(gossip, neighbour);
      return;
    case stage:
    case GossipMessage::Type::last_error: break;
    default: return;
  }

  if (gossip.serial <= serials_[gossip.rank]) return;
  serials_[gossip.rank] = gossip.serial;
  flood(gossip, neighbour);
  if (gossip.type == GossipMessage::Type::last_error) last_errors_[gossip.rank] = gossip.text;
  if (gossip.type == stage && mine != nullptr) mine->stages[gossip.rank] = gossip.number;
}

void FailureDetector::lose(int neighbour, const Loss& what) { hear(neighbour, loss_gossip(neighbour, what)); }

void FailureDetector::join(std::uint64_t key, Membership membership) {
  const Membership& mine = groups_.insert_or_assign(key, std::move(membership)).first->second;
  if (const auto known = bulletins_.find(key); known != bulletins_.end()) mine.on_failure(known->second);
}

void FailureDetector::announce(std::uint64_t key, const std::string& text) {
  hear(rank_, {.type = GossipMessage::Type::bulletin, .key = key, .text = text});
}

void FailureDetector::advance(std::uint64_t key, std::int64_t reached) {
  flood({.type = stage, .rank = rank_, .serial = ++serials_[rank_], .key = key, .number = reached}, rank_);
}

void FailureDetector::set_last_error(const std::string& text) {
  if (std::exchange(last_errors_[rank_], text) == text) return;
  flood({.type = GossipMessage::Type::last_error, .rank = rank_, .serial = ++serials_[rank_], .text = text}, rank_);
}

void FailureDetector::bypass(const std::set<int>& ranks) {
  bypassed_.insert(ranks.begin(), ranks.end());
  reconnect_neighbours();
}

std::vector<FailureDetector::Outgoing> FailureDetector::take_outgoing() { return std::exchange(outgoing_, {}); }

}  // namespace colligo::fault
