// The gossip protocol that spreads lost ranks and group failures across hosts. A state machine with no I/O and no
// clock.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <system_error>
#include <tuple>
#include <vector>

#include "transport/peer_state.hpp"

namespace colligo::fault {

struct Loss {
  transport::PeerState peer_state = transport::PeerState::present;
  std::string reason;
  std::error_code error{};  ///< If `unreachable`: the system error of the failed connect, if there was one.
};

struct GossipMessage {
  enum class Type : std::uint8_t {
    hello,       ///< Makes the sender a neighbour.
    loss,        ///< Rank `rank` is lost; `number` is its `PeerState`.
    bulletin,    ///< A write-once value for `key`: a group's failure, or a Paxos decision.
    stage,       ///< Rank `rank` has reached stage `number` of its shutdown of group `key`.
    last_error,  ///< `text` is the last error of `rank`, to be reported if that rank goes missing.
  };

  Type type = Type::hello;
  int rank = 0;
  std::uint64_t serial = 0;  ///< Numbers the `stage` and `last_error` messages of `rank`, to drop duplicates.
  std::uint64_t key = 0;
  std::int64_t number = 0;
  std::string text{};
  int error = 0;  ///< The errno of a `loss`.

  static auto fields(auto& self) {
    return std::tie(self.type, self.rank, self.serial, self.key, self.number, self.text, self.error);
  }
};

/// Ranks form a ring, sorted by host. Each connects to two *neighbours*, 1 and sqrt(n) places ahead, so it has about
/// four connections however large the job is. Messages are flooded over these connections. When a neighbour is lost,
/// the next rank in the ring replaces it.
///
/// Connections are ordered, and every rank forwards messages in the order received. So no rank learns that a peer has
/// exited before it learns of the failure that made the peer exit.
class FailureDetector {
 public:
  struct Outgoing {
    int to;
    GossipMessage gossip;
  };

  /// State for one group of which this rank is a member. `stages` holds the members' shutdown stages, by job rank.
  struct Membership {
    std::function<void(const std::string&)> on_failure;
    std::map<int, std::int64_t> stages{};
  };

  /// `hosts` numbers each rank's host.
  FailureDetector(int rank, std::vector<int> hosts);

  void hear(int neighbour, const GossipMessage& gossip);
  /// Records that the connection to `neighbour` has ended. If it is cut off, so are all ranks on its host.
  void lose(int neighbour, const Loss& loss);

  void join(std::uint64_t key, Membership membership);
  void quit(std::uint64_t key) { groups_.erase(key); }
  void announce(std::uint64_t key, const std::string& text);
  void advance(std::uint64_t key, std::int64_t stage);
  void set_last_error(const std::string& text);
  /// Adds neighbours so that gossip does not depend on `ranks`, which may be frozen.
  void bypass(const std::set<int>& ranks);
  void leave() {
    flood({.type = GossipMessage::Type::loss, .rank = rank_, .number = static_cast<int>(transport::PeerState::left)},
          rank_);
  }

  const std::set<int>& neighbours() const { return neighbours_; }
  const std::map<int, Loss>& losses() const { return losses_; }
  /// Each returns an empty string if none has been received.
  std::string bulletin(std::uint64_t key) const { return bulletins_.contains(key) ? bulletins_.at(key) : ""; }
  std::string last_error(int rank) const { return last_errors_.contains(rank) ? last_errors_.at(rank) : ""; }
  const Membership& group(std::uint64_t key) const { return groups_.at(key); }

  /// Removes and returns the messages to send, in order.
  std::vector<Outgoing> take_outgoing();

 private:
  void flood(const GossipMessage& gossip, int except);
  bool note_loss(int rank, const Loss& loss);
  bool note_bulletin(std::uint64_t key, const std::string& text);
  void add_neighbour(int rank);
  void reconnect_neighbours();

  int rank_;
  std::vector<int> hosts_;
  std::vector<int> ring_;
  std::set<int> neighbours_;
  std::map<int, Loss> losses_;
  std::map<std::uint64_t, std::string> bulletins_;  // Also of groups that this rank has yet to join.
  std::map<std::uint64_t, Membership> groups_;
  std::map<int, std::uint64_t> serials_;
  std::map<int, std::string> last_errors_;
  std::set<int> bypassed_;
  std::vector<Outgoing> outgoing_;
};

}  // namespace colligo::fault
