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
namespace colligo::health {

/// Who goes on, ascending, and what each has told the others.
struct Verdict {
  std::vector<int> ranks;
  std::vector<std::int64_t> notes;

  auto operator<=>(const Verdict&) const = default;
  static auto fields(auto& self) { return std::tie(self.ranks, self.notes); }
};

/// Ballots are ordered, and each belongs to one rank: `round * size + rank`.
using Ballot = std::int64_t;
inline constexpr Ballot no_ballot = -1;

struct Motion {
  enum class Type : std::uint8_t { ping, prepare, accept, decide };

  Type type = Type::ping;
  Ballot ballot = no_ballot;
  Verdict verdict{};

  auto operator<=>(const Motion&) const = default;
  static auto fields(auto& self) { return std::tie(self.type, self.ballot, self.verdict); }
};

/// Every member's part. A member votes even while its program is elsewhere.
struct Voter {
  std::optional<std::int64_t> note{};  ///< Set once the member's program has come to take part.
  std::vector<int> unheard{};          ///< Those for want of whom it has found no majority, if it has.
  Ballot promised = no_ballot;
  Ballot accepted = no_ballot;
  Verdict verdict{};
  bool decided = false;

  void hear(const Motion& motion);
  /// A copy, without the verdict where that is of no use.
  Voter answer_to(const Motion& motion) const;

  auto operator<=>(const Voter&) const = default;
  static auto fields(auto& self) {
    return std::tie(self.note, self.unheard, self.promised, self.accepted, self.verdict, self.decided);
  }
};

/// Whether `voters` may speak for a group of `size`: they are more than half of those not known to be `dead`, or
/// exactly half with the lowest rank among them.
bool is_quorum(int size, const std::set<int>& voters, const std::set<int>& dead);

/// One attempt to get a verdict. Put `motion` to all, pass on each answer, and `close` when no more will come.
class Proposer {
 public:
  enum class Outcome : std::uint8_t {
    carried,      ///< `motion` is now the one to put. If that is `decide`, the verdict stands.
    outbid,       ///< By `rival`.
    no_majority,  ///< This side may not go on.
  };

  /// Outbids `rival`.
  Proposer(int rank, int size, Ballot rival);

  const Motion& motion() const { return motion_; }
  Ballot rival() const { return rival_; }
  const std::set<int>& supporters() const { return supporters_; }
  /// Whether more answers could change nothing.
  bool settled() const { return decided_ || rival_ != no_ballot; }

  void hear(int rank, const Voter& answer);
  Outcome close(const std::set<int>& dead);

  auto operator<=>(const Proposer&) const = default;

 private:
  int size_;
  Motion motion_;
  Ballot rival_ = no_ballot;
  std::optional<Verdict> decided_;
  Voter best_;  // The answer with the latest accepted verdict, which may have been decided somewhere.
  std::set<int> supporters_;
  std::set<int> silent_;  // In the poll before this one.
  std::map<int, std::int64_t> notes_;
};

}  // namespace colligo::health
// NOLINTEND(modernize-use-nullptr)
