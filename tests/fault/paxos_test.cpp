// Explores every order of events in small groups, with the real state machines.
//
// Any rank may propose at any time and any may die. The group may split in two, which is also what a frozen rank
// looks like, and heal. A motion that could not be delivered may arrive at any later time. News of a death may lag,
// and does not cross the split. The last rank's program may come late, or never.
#include "fault/paxos.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <iostream>
#include <limits>
#include <unordered_set>

#include "util/digest.hpp"

namespace colligo::fault {
namespace {

struct Limits {
  int size;
  int proposals;
  int deaths;
  bool split;
};

struct Member {
  Acceptor acceptor{};
  std::optional<Proposer> proposer{};
  unsigned answered = 0;
  bool alive = true;
  bool died_before_split = false;
};

struct World {
  std::vector<Member> members;
  std::set<std::pair<int, PaxosMessage>> strays{};
  int proposals = 0;
  int deaths = 0;
  unsigned side = 0;  // The ranks on one side of the split, once there has been one.
  bool healed = false;

  int size() const { return static_cast<int>(members.size()); }
  bool same_side(int a, int b) const { return (side >> a & 1) == (side >> b & 1); }
  bool reaches(int from, int to) const { return members[to].alive && (healed || same_side(from, to)); }

  std::set<int> deaths_known_to(int rank) const {
    std::set<int> dead;
    for (int other = 0; other < size(); ++other) {
      if (!members[other].alive && (members[other].died_before_split || same_side(rank, other))) dead.insert(other);
    }
    return dead;
  }

  void propose(int rank) {
    members[rank].proposer.emplace(rank, size(), members[rank].acceptor.promised);
    members[rank].answered = 0;
  }

  void deliver(int from, int to) {
    Proposer& proposer = *members[from].proposer;
    members[to].acceptor.hear(proposer.paxos_message());
    proposer.hear(to, members[to].acceptor.answer_to(proposer.paxos_message()));
    members[from].answered |= 1U << to;
  }

  Proposer::Outcome close(int rank, const std::set<int>& dead) {
    Member& member = members[rank];
    for (int other = 0; other < size(); ++other) {
      if (members[other].alive && (member.answered >> other & 1) == 0)
        strays.emplace(other, member.proposer->paxos_message());
    }
    const Proposer::Outcome outcome = member.proposer->close(dead);
    const bool decided = member.proposer->paxos_message().type == PaxosMessage::Type::decide;
    if (decided) member.acceptor.hear(member.proposer->paxos_message());
    if (decided || outcome != Proposer::Outcome::carried) member.proposer.reset();
    member.answered = 0;
    return outcome;
  }
};

class Explorer {
 public:
  explicit Explorer(Limits limits) : limits_(limits) {}

  std::size_t run() {
    World start{std::vector<Member>(limits_.size)};
    for (int rank = 0; rank + 1 < limits_.size; ++rank) start.members[rank].acceptor.note = 10 + rank;
    add(start);
    while (!open_.empty() && !testing::Test::HasFailure()) {
      const World world = std::move(open_.back());
      open_.pop_back();
      check_safety(world);
      if (calmed_.insert(fingerprint(world, false)).second) check_progress(world);
      expand(world);
    }
    return seen_.size();
  }

 private:
  void add(World world) {
    std::erase_if(world.strays, [&](const auto& stray) {
      Acceptor acceptor = world.members[stray.first].acceptor;
      acceptor.hear(stray.second);
      return !world.members[stray.first].alive || acceptor == world.members[stray.first].acceptor;
    });
    if (seen_.insert(fingerprint(world, true)).second) open_.push_back(std::move(world));
  }

  /// Of the acceptors and the network, and if `whole` also of what is under way.
  std::uint64_t fingerprint(const World& world, bool whole) {
    const auto number = [](auto& known, const auto& value) {
      return known.try_emplace(value, known.size()).first->second;
    };
    Digest digest;
    digest.add(world.side).add(world.healed).add(whole ? world.proposals : 0);
    for (const Member& member : world.members) {
      digest.add(number(acceptors_, member.acceptor)).add(member.alive).add(member.died_before_split);
      digest.add(member.proposer.has_value());
      if (whole && member.proposer) digest.add(number(proposers_, *member.proposer)).add(member.answered);
    }
    return whole ? digest.add(number(strays_, world.strays)).value() : digest.value();
  }

  template <class Change>
  void step(World world, Change change) {
    change(world);
    add(std::move(world));
  }

  void expand(const World& now) {
    for (int rank = 0; rank < now.size(); ++rank) {
      if (now.members[rank].alive) expand_rank(now, rank);
    }
    for (const auto& stray : now.strays)
      step(now, [&](World& next) { next.members[stray.first].acceptor.hear(stray.second); });
    for (unsigned side = 1; limits_.split && now.side == 0 && side < 1U << (now.size() - 1); ++side) {
      step(now, [&](World& next) { next.side = side; });
    }
    if (now.side != 0) step(now, [](World& next) { next.healed = true; });
  }

  void expand_rank(const World& now, int rank) {
    const Member& member = now.members[rank];
    if (!member.acceptor.note) step(now, [&](World& next) { next.members[rank].acceptor.note = 10 + rank; });
    if (now.deaths < limits_.deaths) {
      step(now, [&](World& next) {
        // Its decision stays on record: the program may have acted on it.
        next.members[rank] = {member.acceptor.decided ? member.acceptor : Acceptor(), {}, 0, false, now.side == 0};
        ++next.deaths;
      });
    }
    if (member.acceptor.note && !member.acceptor.decided && !member.proposer && now.proposals < limits_.proposals) {
      step(now, [&](World& next) {
        next.propose(rank);
        ++next.proposals;
      });
    }
    if (!member.proposer) return;

    bool all_heard = true;
    for (int other = 0; other < now.size(); ++other) {
      if ((member.answered >> other & 1) != 0 || !now.reaches(rank, other)) continue;
      all_heard = false;
      step(now, [&](World& next) { next.deliver(rank, other); });
    }
    if (!all_heard && !member.proposer->settled()) return;
    step(now, [&](World& next) { next.close(rank, now.deaths_known_to(rank)); });
    step(now, [&](World& next) { next.close(rank, {}); });
  }

  /// There is one decision, and it says of each rank what that rank said.
  static void check_safety(const World& world) {
    std::set<Decision> decisions;
    for (const Member& member : world.members) {
      if (member.acceptor.decided) decisions.insert(member.acceptor.decision);
    }
    ASSERT_LE(decisions.size(), 1) << "split " << world.side << ", healed " << world.healed;
    for (const Decision& decision : decisions) {
      const std::vector<int> ranks = decision.ranks();
      ASSERT_FALSE(ranks.empty());
      for (std::size_t i = 0; i < ranks.size(); ++i) ASSERT_EQ(decision.notes()[i], 10 + ranks[i]);
    }
  }

  /// Left in peace, a rank gets the decision if its side has the majority. If not, it makes none.
  static void check_progress(const World& world) {
    for (int rank = 0; rank < world.size(); ++rank) {
      const Member& member = world.members[rank];
      if (!member.alive || !member.acceptor.note || member.acceptor.decided || member.proposer) continue;
      const std::set<int> dead = world.deaths_known_to(rank);
      std::vector<int> ours;
      std::vector<int> theirs;
      bool rumour = false;
      for (int other = 0; other < world.size(); ++other) {
        if (!dead.contains(other)) (world.reaches(rank, other) ? ours : theirs).push_back(other);
        rumour = rumour || (world.reaches(rank, other) && world.members[other].acceptor.decided);
      }
      const bool majority = ours.size() > theirs.size() || (ours.size() == theirs.size() && ours[0] < theirs[0]);

      World calm = world;
      for (Ballot promised = member.acceptor.promised; promised != no_ballot || !calm.members[rank].proposer;) {
        std::optional<Proposer>& proposer = calm.members[rank].proposer;
        if (!proposer) proposer.emplace(rank, world.size(), promised);
        for (const int other : ours) calm.deliver(rank, other);
        promised = proposer->preempted_by();
        if (calm.close(rank, dead) == Proposer::Outcome::no_majority || calm.members[rank].acceptor.decided) break;
        if (promised == no_ballot) promised = 0;
      }
      ASSERT_EQ(calm.members[rank].acceptor.decided, majority || rumour);
      check_safety(calm);
    }
  }

  Limits limits_;
  std::map<Acceptor, std::size_t> acceptors_;
  std::map<Proposer, std::size_t> proposers_;
  std::map<std::set<std::pair<int, PaxosMessage>>, std::size_t> strays_;
  std::unordered_set<std::uint64_t> seen_;
  std::unordered_set<std::uint64_t> calmed_;
  std::vector<World> open_;
};

void explore(Limits limits) {
  const std::size_t states = Explorer(limits).run();
  std::cout << limits.size << " ranks, " << limits.proposals << " proposals, " << limits.deaths << " deaths"
            << (limits.split ? ", a split: " : ": ") << states << " states\n";
  EXPECT_GT(states, 100);
}

TEST(Agreement, TwoRanks) { explore({.size = 2, .proposals = 3, .deaths = 1, .split = true}); }
TEST(Agreement, ThreeRanksWithDeaths) { explore({.size = 3, .proposals = 2, .deaths = 2, .split = false}); }
TEST(Agreement, ThreeRanksWithADeathAndASplit) { explore({.size = 3, .proposals = 2, .deaths = 1, .split = true}); }
TEST(Agreement, FourRanksWithADeathAndASplit) { explore({.size = 4, .proposals = 1, .deaths = 1, .split = true}); }

TEST(Decision, HoldsAnyRanksAndNotes) {
  constexpr int size = 7;
  for (int choice = 0; choice < 3 * 3 * 3 * 3 * 3 * 3 * 3; ++choice) {  // Each rank is absent, or has one of two notes.
    Decision decision;
    std::vector<int> ranks;
    std::vector<std::int64_t> notes;
    for (int rank = 0, digits = choice; rank < size; ++rank, digits /= 3) {
      if (digits % 3 != 0) decision.add(ranks.emplace_back(rank), notes.emplace_back(-(digits % 3)));
    }
    ASSERT_EQ(std::pair(decision.ranks(), decision.notes()), std::pair(ranks, notes));
    for (int rank = -1; rank <= size; ++rank) ASSERT_EQ(decision.contains(rank), std::ranges::count(ranks, rank) > 0);
    ASSERT_EQ(decision.fits(size - 1), !decision.contains(size - 1));
  }
  for (const Decision& malformed : {Decision{{{-1, 2}}}, Decision{{{0, 0}}}, Decision{{{0, 2}, {1, 1}}},
                                    Decision{{{1, std::numeric_limits<int>::max()}}}}) {
    EXPECT_FALSE(malformed.fits(size));
  }
}

}  // namespace
}  // namespace colligo::fault
