// How the members of a broken group agree on who goes on: single-decree Paxos, with a quorum that leaves out the
// confirmed dead. Two state machines with no I/O and no clock. Ranks are the group's.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

// NOLINTBEGIN(modernize-use-nullptr): Clang 14 takes the zero in a defaulted comparison for a pointer.
namespace colligo::fault {

/// Who goes on, ascending, and what each has told the others.
struct Decision {
  std::vector<int> ranks;
  std::vector<std::int64_t> notes;

  auto operator<=>(const Decision&) const = default;
  static auto fields(auto& self) { return std::tie(self.ranks, self.notes); }
};

/// Ballots are ordered, and each belongs to one rank: `round * size + rank`.
using Ballot = std::int64_t;
inline constexpr Ballot no_ballot = -1;

struct PaxosMessage {
  enum class Type : std::uint8_t { ping, prepare, accept, decide };

  Type type = Type::ping;
  Ballot ballot = no_ballot;
  Decision decision{};

  auto operator<=>(const PaxosMessage&) const = default;
  static auto fields(auto& self) { return std::tie(self.type, self.ballot, self.decision); }
};

/// Every member's part. A member votes even while its program is elsewhere.
struct Acceptor {
  std::optional<std::int64_t> note{};  ///< Set once the member's program has come to take part.
  std::vector<int> unheard{};          ///< Those for want of whom it has found no majority, if it has.
  Ballot promised = no_ballot;
  Ballot accepted = no_ballot;
  Decision decision{};
  bool decided = false;

  void hear(const PaxosMessage& paxos_message);
  /// A copy, without the decision where that is of no use.
  Acceptor answer_to(const PaxosMessage& paxos_message) const;

  auto operator<=>(const Acceptor&) const = default;
  static auto fields(auto& self) {
    return std::tie(self.note, self.unheard, self.promised, self.accepted, self.decision, self.decided);
  }
};

/// Whether `acceptors` may speak for a group of `size`: they are more than half of those not known to be `dead`, or
/// exactly half with the lowest rank among them.
bool is_quorum(int size, const std::set<int>& acceptors, const std::set<int>& dead);

/// One attempt to get a decision. Put `paxos_message` to all, pass on each answer, and `close` when no more will come.
class Proposer {
 public:
  enum class Outcome : std::uint8_t {
    carried,      ///< `paxos_message` is now the one to put. If that is `decide`, the decision stands.
    outbid,       ///< By `rival`.
    no_majority,  ///< This side may not go on.
  };

  /// Outbids `rival`.
  Proposer(int rank, int size, Ballot rival);

  const PaxosMessage& paxos_message() const { return paxos_message_; }
  Ballot rival() const { return rival_; }
  const std::set<int>& supporters() const { return supporters_; }
  /// Whether more answers could change nothing.
  bool settled() const { return decided_ || rival_ != no_ballot; }

  void hear(int rank, const Acceptor& answer);
  Outcome close(const std::set<int>& dead);

  auto operator<=>(const Proposer&) const = default;

 private:
  int size_;
  PaxosMessage paxos_message_;
  Ballot rival_ = no_ballot;
  std::optional<Decision> decided_;
  Acceptor best_;  // The answer with the latest accepted decision, which may have been decided somewhere.
  std::set<int> supporters_;
  std::set<int> silent_;  // In the poll before this one.
  std::map<int, std::int64_t> notes_;
};

}  // namespace colligo::fault
// NOLINTEND(modernize-use-nullptr)
