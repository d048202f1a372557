#include "fault/diagnosis.hpp"

#include <gtest/gtest.h>

#include <random>

#include "util/serialize.hpp"

namespace colligo::fault {
namespace {

using namespace std::chrono_literals;
using Ids = std::set<Id>;

Wait wait_in(std::uint64_t group, std::vector<Id> missing, Duration lasted = 9s) {
  return {group, "g", 5, "call 5", std::move(missing), lasted};
}

RankSnapshot waiting(const Wait& wait) { return {{{wait.group, "g", wait.call}}, {wait}}; }

TEST(Diagnosis, NeighboursInTheSameCallAreNotBlamedAndAllLateMembersAre) {
  const RankSnapshot late{{{1, "g", 4}}};
  const Survey survey{{{1, waiting(wait_in(1, {2}))}, {2, late}, {3, {{{1, "g", 5}}}}, {4, late}}, {5}};
  const Diagnosis found = diagnose(0, wait_in(1, {1}), {1, 2, 3, 4, 5}, survey);
  EXPECT_EQ(found.causes, (Ids{2, 4, 5}));
  EXPECT_TRUE(found.unasked.empty());
}

TEST(Diagnosis, AMemberStuckInsideTheCallIsBlamedIfNobodyIsLate) {
  const Survey survey{{{1, waiting(wait_in(1, {2}))}, {2, {{{1, "g", 5}}}}}};
  EXPECT_EQ(diagnose(0, wait_in(1, {1}), {1, 2}, survey).causes, Ids{2});
}

TEST(Diagnosis, NobodyIsBlamedForDataOnItsWay) {
  const Wait own = wait_in(1, {1});
  Wait moving = own;
  moving.moving = true;
  const Wait transfer{2, "h", Wait::message, "recv", {2}, 9s, true};
  EXPECT_TRUE(diagnose(0, own, {1}, {{{1, waiting(wait_in(1, {0}))}}}).under_way);
  EXPECT_TRUE(diagnose(0, own, {1}, {{{1, {{{1, "g", 5, 5}}}}}}).under_way);
  EXPECT_TRUE(diagnose(0, own, {1}, {.slow = {1}}).under_way);
  EXPECT_TRUE(diagnose(0, moving, {1}, {{{1, {{{1, "g", 5}}}}}}).under_way);
  EXPECT_TRUE(diagnose(0, own, {1}, {{{1, {.waits = {transfer}}}}}).under_way);

  EXPECT_EQ(diagnose(0, own, {1}, {{{1, {.waits = {transfer}}}}, {2}}).causes, Ids{2});
  const Diagnosis found = diagnose(0, moving, {1, 2}, {.seen = {{2, {}}}, .slow = {1}});
  EXPECT_FALSE(found.under_way);
  EXPECT_EQ(found.causes, Ids{2});
}

TEST(Diagnosis, ABriefWaitElsewhereIsNoExcuse) {
  const Survey survey{{{1, waiting(wait_in(2, {2}, 30ms))}, {2, {}}}};
  EXPECT_EQ(diagnose(0, wait_in(1, {1}), {}, survey).causes, Ids{1});
}

TEST(Diagnosis, AnErrorElsewherePassesTheBlameOn) {
  const Diagnosis found = diagnose(0, wait_in(1, {1}), {}, {{{1, {.root_cause = RootCause{{7}, "why"}}}}});
  EXPECT_EQ(found.causes, Ids{7});
  EXPECT_EQ(found.root_cause, "why");
}

// Each process waits, in a group of its own, for one other or for nobody. The reference just follows the arrows.
TEST(Diagnosis, ChainsEndAtTheirFirstCauseOrInTheirCycle) {
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    const Id size = 2 + random() % 7;
    std::map<Id, Id> arrows;
    for (Id who = 0; who < size; ++who) {
      if (who == 0 || random() % 5 != 0) arrows[who] = (who + 1 + random() % (size - 1)) % size;
    }
    std::vector<Id> path{0};
    while (arrows.contains(path.back()) && std::ranges::count(path, arrows[path.back()]) == 0) {
      path.push_back(arrows[path.back()]);
    }
    const bool cycle = arrows.contains(path.back());
    const Ids expected(cycle ? std::ranges::find(path, arrows[path.back()]) : path.end() - 1, path.end());

    Survey survey;
    Diagnosis found;
    do {
      for (const Id who : found.unasked) {
        survey.seen[who] = arrows.contains(who) ? waiting(wait_in(who, {arrows[who]})) : RankSnapshot();
      }
      found = diagnose(0, wait_in(0, {arrows[0]}), {}, survey);
    } while (!found.unasked.empty());
    ASSERT_EQ(found.causes, expected) << "round " << round;
    ASSERT_EQ(found.cycle.size(), cycle ? expected.size() : 0);
    ASSERT_EQ(found.chain.size(), cycle ? 0 : path.size() - 2);
    for (const auto& step : cycle ? found.cycle : found.chain) ASSERT_EQ(step.next, arrows[step.who]);
  }
}

TEST(Record, KeepsEveryValueAndRefusesEveryTruncation) {
  const RankSnapshot sent{{{~0ULL, std::string("a\0b", 3), INT64_MIN, INT64_MAX, true}}, {wait_in(1, {0, 1ULL << 63})}};
  const std::string bytes = pack(sent);
  const RankSnapshot got = unpack<RankSnapshot>(bytes).value();
  EXPECT_EQ(Progress::fields(got.groups.at(0)), Progress::fields(sent.groups[0]));
  EXPECT_EQ(Wait::fields(got.waits.at(0)), Wait::fields(sent.waits[0]));
  for (std::size_t length = 0; length < bytes.size(); ++length)
    EXPECT_FALSE(unpack<RankSnapshot>(bytes.substr(0, length)));
  EXPECT_FALSE(unpack<RankSnapshot>(bytes + '\0'));
  EXPECT_FALSE(unpack<RankSnapshot>(pack(INT64_MAX)));
}

}  // namespace
}  // namespace colligo::fault
