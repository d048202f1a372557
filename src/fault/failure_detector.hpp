// What one rank knows of the others across hosts, and what it must tell them. A state machine with no I/O and no clock.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "transport/peer_state.hpp"

namespace colligo::fault {

struct Loss {
  transport::PeerState peer_state = transport::PeerState::present;
  std::string reason;
};

struct GossipMessage {
  enum class Type : std::uint8_t {
    hello,     ///< Makes the sender a neighbour.
    loss,      ///< Rank `rank` has met the fate `number`.
    bulletin,  ///< What holds for `key`, once and for all: a group's failure, or a decision.
    stage,     ///< Rank `rank` has reached stage `number` of its shutdown of group `key`.
    words,     ///< What to say of rank `rank` if it should be missed.
  };

  Type type = Type::hello;
  int rank = 0;
  std::uint64_t serial = 0;  ///< Counts the stages and words that come from `rank`.
  std::uint64_t key = 0;
  std::int64_t number = 0;
  std::string text{};

  static auto fields(auto& self) {
    return std::tie(self.type, self.rank, self.serial, self.key, self.number, self.text);
  }
};

/// Ranks stand in a ring, host by host. Each watches two ranks ahead of it, one near and one far, and is watched by
/// about two, however large the job. News floods along those links, and a link to a lost rank moves on to the next.
///
/// Links keep their order and every rank passes news on in the order heard. So nobody hears that a rank has exited
/// before hearing of the failure that made it exit.
class FailureDetector {
 public:
  struct Outgoing {
    int to;
    GossipMessage gossip;
  };

  /// This rank's part in a group.
  struct Membership {
    std::function<void(const std::string&)> on_failure;
    std::map<int, std::int64_t> stages{};
  };

  /// `hosts` numbers each rank's host.
  FailureDetector(int rank, std::vector<int> hosts);

  void hear(int neighbour, const GossipMessage& gossip);
  /// The link to a neighbour has ended. A host that is cut off takes all of its ranks along.
  void lose(int neighbour, const Loss& loss);

  void join(std::uint64_t key, Membership membership);
  void quit(std::uint64_t key) { groups_.erase(key); }
  void announce(std::uint64_t key, const std::string& text);
  void advance(std::uint64_t key, std::int64_t stage);
  void set_last_error(const std::string& text);
  /// Links up around `ranks`, which may be frozen.
  void bypass(const std::set<int>& ranks);
  void leave() {
    flood({.type = GossipMessage::Type::loss, .rank = rank_, .number = static_cast<int>(transport::PeerState::left)},
          rank_);
  }

  const std::set<int>& neighbours() const { return neighbours_; }
  const std::map<int, Loss>& losses() const { return losses_; }
  /// Both are empty if there has been none.
  std::string bulletin(std::uint64_t key) const { return bulletins_.contains(key) ? bulletins_.at(key) : ""; }
  std::string last_error(int rank) const { return words_.contains(rank) ? words_.at(rank) : ""; }
  const Membership& group(std::uint64_t key) const { return groups_.at(key); }

  /// What is to be sent, in order.
  std::vector<Outgoing> take_outgoing();

 private:
  void flood(const GossipMessage& gossip, int except);
  bool note_loss(int rank, const Loss& loss);
  bool note_bulletin(std::uint64_t key, const std::string& text);
  void befriend(int rank);
  void mend_links();

  int rank_;
  std::vector<int> hosts_;
  std::vector<int> ring_;
  std::set<int> neighbours_;
  std::map<int, Loss> losses_;
  std::map<std::uint64_t, std::string> bulletins_;  // Also of groups that this rank has yet to join.
  std::map<std::uint64_t, Membership> groups_;
  std::map<int, std::uint64_t> serials_;
  std::map<int, std::string> words_;
  std::set<int> bypassed_;
  std::vector<Outgoing> outgoing_;
};

}  // namespace colligo::fault
