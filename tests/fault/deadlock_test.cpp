#include "fault/deadlock.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <random>

namespace colligo::fault {
namespace {

using namespace std::chrono_literals;
using Activities = std::map<Id, Activity>;

constexpr std::uint64_t world = 1;

Activity receiving_from(std::vector<Id> senders, Duration timeout = 30min) {
  return {Activity::State::quiescent,
          {{{world, "g", Wait::message, "recv", std::move(senders)}, timeout, timeout}},
          {{world, 4}}};
}

/// Asks, as a detector does, only for the activities that the search wants.
std::optional<Deadlock> search(const SuspectCall& suspect, const Activities& all,
                               Activity::State least = Activity::State::quiescent) {
  Activities seen;
  for (;;) {
    const DeadlockSearch found = find_deadlock(suspect, seen, least);
    if (found.unasked.empty()) return found.deadlock;
    seen.emplace(found.unasked.front(), all.at(found.unasked.front()));
  }
}

const SuspectCall recv_on_0{0, world, Wait::message};

// The reference follows every path. A process is on a deadlock if all that it can reach wait, and can reach it too.
TEST(Deadlock, ReceivesFromSetsOfSendersAgreeWithReachability) {
  std::mt19937 random(1);
  int deadlocks = 0;
  for (int round = 0; round < 3000; ++round) {
    const Id size = 1 + random() % 6;
    Activities all;
    std::vector<std::set<Id>> reach(size);
    for (Id who = 0; who < size; ++who) {
      for (unsigned count = random() % 8 == 0 ? 0 : 1 + random() % 2; count > 0; --count)
        reach[who].insert(random() % size);
      all[who] = reach[who].empty() ? Activity() : receiving_from({reach[who].begin(), reach[who].end()});
    }
    for (Id pass = 0; pass < size; ++pass) {
      for (std::set<Id>& set : reach) {
        for (const Id other : std::set(set)) set.merge(std::set(reach[other]));
      }
    }
    const bool expected =
        !reach[0].empty() && std::ranges::all_of(reach[0], [&](Id who) { return reach[who].contains(0); });

    const std::optional<Deadlock> found = search(recv_on_0, all);
    ASSERT_EQ(found.has_value(), expected) << "round " << round;
    if (!found) continue;
    ++deadlocks;
    ASSERT_EQ(found->processes, std::vector(reach[0].begin(), reach[0].end()));
    for (std::size_t i = 0; i < found->cycle.size(); ++i) {
      const Step& step = found->cycle[i];
      ASSERT_EQ(std::ranges::count(step.where.missing, step.next), 1);
      ASSERT_EQ(step.next, found->cycle[(i + 1) % found->cycle.size()].who);
    }
  }
  EXPECT_GT(deadlocks, 500);
}

TEST(Deadlock, WhateverCanStillEndAWaitRulesItOut) {
  const std::vector<std::function<void(Activity&)>> changes{
      [](Activity& it) { it.state = Activity::State::blocked; },
      [](Activity& it) { it.stalls[0].wait.moving = true; },
      [](Activity& it) { ++it.traffic[0].sent; },
      [](Activity& it) { --it.traffic[0].received; },
      [](Activity& it) { it.groups.clear(); },
      [](Activity& it) { it.stalls.push_back(receiving_from({2}).stalls[0]); },
      [](Activity& it) { it.stalls[0].timeout = it.stalls[0].time_left = 5s; },
  };
  Activities all{{0, receiving_from({1})}, {1, receiving_from({0})}, {2, {}}};
  all[0].traffic = {{0, 1, 7, 9}};
  all[1].traffic = {{0, 0, 9, 7}};
  ASSERT_TRUE(search(recv_on_0, all));
  for (std::size_t i = 0; i < changes.size(); ++i) {
    Activities changed = all;
    changes[i](changed[1]);
    EXPECT_FALSE(search(recv_on_0, changed)) << "change " << i;
  }
}

TEST(Deadlock, ACollectiveIsEndlessOnlyForAStuckMemberThatHasNotBegunIt) {
  const Activity in_call{Activity::State::quiescent, {{{world, "g", 5, "call 5", {1, 2}}, 30min, 30min}}, {{world, 5}}};
  Activities all{{0, in_call}, {1, receiving_from({0})}, {2, {}}};
  const SuspectCall suspect{0, world, 5, {1, 2}};
  EXPECT_EQ(search(suspect, all).value_or(Deadlock()).processes, (std::vector<Id>{0, 1}));
  EXPECT_EQ(search({1, world, Wait::message}, all).value_or(Deadlock()).processes, (std::vector<Id>{0, 1}));
  all[1].groups[0].begun = 5;  // It has finished, and its data is on the way.
  EXPECT_FALSE(search(suspect, all));
}

TEST(Deadlock, OnlyTheCallsWithTheShortestTimeoutFail) {
  Activities all{{0, receiving_from({1}, 1min)}, {1, receiving_from({0}, 30min)}};
  all[1].stalls[0].wait.group = 2;
  for (auto& entry : all) entry.second.groups.push_back({2, 0});
  EXPECT_EQ(search(recv_on_0, all).value_or(Deadlock()).groups, std::vector{world});
  EXPECT_FALSE(search({1, 2, Wait::message}, all));
  EXPECT_TRUE(search({1, 2, Wait::message}, all, Activity::State::waiting));
}

}  // namespace
}  // namespace colligo::fault
