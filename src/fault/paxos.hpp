// Single-decree Paxos, by which the members of a failed group agree on the survivors. The quorum leaves out ranks that
// are confirmed dead. `Acceptor` and `Proposer` are state machines with no I/O and no clock. Ranks are group ranks.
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

/// The surviving ranks, and the `note` that each passed to `agree`. It is sent to every member, so it holds runs of
/// ranks: its size follows the number of gaps and changes of note, and not the size of the group.
struct Decision {
  struct Run {
    int first = 0;
    int count = 0;
    std::int64_t note = 0;

    auto operator<=>(const Run&) const = default;
    static auto fields(auto& self) { return std::tie(self.first, self.count, self.note); }
  };

  std::vector<Run> runs;

  /// `rank` must be higher than those that were added before.
  void add(int rank, std::int64_t note);
  /// Whether the runs ascend, and lie within a group of `size`. Check this of a decision that came from a peer.
  bool fits(int size) const;

  bool contains(int rank) const;
  /// The ranks, ascending, and their notes in the same order.
  std::vector<int> ranks() const;
  std::vector<std::int64_t> notes() const;

  auto operator<=>(const Decision&) const = default;
  static auto fields(auto& self) { return std::tie(self.runs); }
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

/// The acceptor state of one member. The control thread runs it, so a member votes even before it calls `agree`.
struct Acceptor {
  std::optional<std::int64_t> note{};  ///< Set once this member has called `agree`.
  std::vector<int> unheard{};          ///< If it has failed to get a majority: the ranks that did not answer.
  Ballot promised = no_ballot;
  Ballot accepted = no_ballot;
  Decision decision{};
  bool decided = false;

  void hear(const PaxosMessage& paxos_message);
  /// Returns the reply to `paxos_message`: a copy of this state, without `decision` unless the sender needs it.
  Acceptor answer_to(const PaxosMessage& paxos_message) const;

  auto operator<=>(const Acceptor&) const = default;
  static auto fields(auto& self) {
    return std::tie(self.note, self.unheard, self.promised, self.accepted, self.decision, self.decided);
  }
};

/// Whether `acceptors` are a quorum in a group of `size`: more than half of the ranks not known to be `dead`, or
/// exactly half including the lowest of those ranks.
bool is_quorum(int size, const std::set<int>& acceptors, const std::set<int>& dead);

/// One ballot. In each phase, send `paxos_message()` to all members, pass each answer to `hear`, and call `close` when
/// no more will come.
class Proposer {
 public:
  enum class Outcome : std::uint8_t {
    carried,      ///< `paxos_message()` is the next to send. If its type is `decide`, the decision is final.
    outbid,       ///< An acceptor has promised the higher ballot `preempted_by()`.
    no_majority,  ///< Too few acceptors answered, so this rank must not continue.
  };

  /// Starts with a ballot higher than `promised`.
  Proposer(int rank, int size, Ballot promised);

  const PaxosMessage& paxos_message() const { return paxos_message_; }
  Ballot preempted_by() const { return preempted_by_; }
  const std::set<int>& supporters() const { return supporters_; }
  /// Whether more answers could change nothing.
  bool settled() const { return decided_ || preempted_by_ != no_ballot; }

  void hear(int rank, const Acceptor& answer);
  Outcome close(const std::set<int>& dead);

  auto operator<=>(const Proposer&) const = default;

 private:
  int size_;
  PaxosMessage paxos_message_;
  Ballot preempted_by_ = no_ballot;
  std::optional<Decision> decided_;
  Acceptor best_;  // The answer with the latest accepted decision, which may have been decided somewhere.
  std::set<int> supporters_;
  std::set<int> silent_;  // The ranks that did not answer in the previous phase.
  std::map<int, std::int64_t> notes_;
};

}  // namespace colligo::fault
// NOLINTEND(modernize-use-nullptr)
