// Which of four things has happened, and to whom first.
#include <gmock/gmock.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "fault/ancestor_probe.hpp"
#include "fault/status_registry.hpp"
#include "support/ranks.hpp"
#include "util/settings.hpp"

namespace colligo::test {
namespace {

using testing::HasSubstr;

void barrier_within(const Group& group, Duration timeout) { group.run({.timeout = timeout}); }

void shorten_host_timeout(Options& /*options*/) { setenv(settings::host_timeout, "3", 1); }

TEST(Blame, FrozenRanksAreNamedLongBeforeTheTimeout) {
  using Wait = std::function<void(const Group&)>;
  const std::vector<std::pair<Wait, std::vector<int>>> cases{
      {[](auto& world) { world.barrier(); }, {0, 3}},
      {[](auto& world) { world.recv(Buffer(), world.rank() - 1); }, {0}},
  };
  for (const auto& entry : cases) {
    on_ranks({.size = 4, .victims = {0, 3}, .adjust = shorten_host_timeout}, [&](const Group& world) {
      line_up();
      // Both stop at once. A rank that has been silent for much less time than another is not yet named.
      if (world.rank() == 1) {
        for (const int victim : {0, 3}) kill(pid_of(victim), SIGSTOP);
      }
      await_stop(0);
      await_stop(3);
      const Deadline soon(15s);
      EXPECT_TRUE(throws([&] { entry.first(world); }, "Unresponsive", entry.second, "frozen or cut off"));
      EXPECT_FALSE(soon.passed());
    });
  }
}

TEST(Blame, AFrozenRankIsNamedThoughTheWaitersAncestorsAreFrozenOrElsewhere) {
  for (const int frozen : {1, 11}) {  // Rank 1 is the parent of all that wait.
    on_ranks({.size = 12, .victims = {frozen}, .adjust = shorten_host_timeout}, [&](const Group& world) {
      line_up();
      if (world.rank() == frozen) raise(SIGSTOP);
      if (world.rank() < fault::AncestorProbe::fan_in) return await_ends({8, 9, 10});
      EXPECT_TRUE(throws([&] { world.barrier(); }, "Unresponsive", {frozen}, "frozen or cut off"));
    });
  }
}

TEST(Blame, ARankLeavesTheQueriesToAnyAncestorThatWaitsInTheSameCall) {
  before_init({.size = 3}, [](const Options& options) {
    const int rank = *options.rank;
    const comm::Runtime runtime(options, {.machine = std::to_string(rank)});
    // Process 0 is rank 100 of the group, process 1 is its parent, and process 2 its grandparent.
    fault::RankMap rank_map{runtime.job(), "group", 7, std::vector<int>(101)};
    rank_map.members[12] = 1;
    rank_map.members[1] = 2;
    const auto call = [](int number) { return fault::Wait{7, "group", number, "barrier", {}}; };
    fault::StatusRegistry::Registration<fault::StatusRegistry::WaitEntry> entry(*runtime.job()->registry, {call(rank)});
    line_up();
    using Result = fault::AncestorProbe::Result;
    for (int number = 1; rank == 0 && number <= 3; ++number) {
      fault::AncestorProbe probe(rank_map, 100);
      Result result{};
      while ((result = probe.advance(call(number))) == Result::pending) std::this_thread::sleep_for(1ms);
      EXPECT_EQ(result, number < 3 ? Result::found : Result::none);
    }
    line_up();
    EXPECT_FALSE(entry.with([](const auto& own) { return own.lowest_asker; }));
  });
}

TEST(Blame, EachOfManyWhoWaitForAFrozenRankToMakeTheirMemoryNamesItInTime) {
  on_ranks({.size = 10, .victims = {0}, .adjust = shorten_host_timeout}, [&](const Group& world) {
    line_up();
    if (world.rank() == 0) raise(SIGSTOP);
    const Deadline soon(15s);
    EXPECT_TRUE(throws([&] { world.subgroup(world.members()); }, "Unresponsive", {0}, "while forming"));
    EXPECT_FALSE(soon.passed());
    world.store()->set(std::to_string(world.rank()), "1", 60s);
    for (int rank = 1; rank < world.size(); ++rank) world.store()->get(std::to_string(rank), 60s);
  });
}

TEST(Blame, ARankThatIsElsewhereIsNamedInAWarningAndThenAtTheTimeout) {
  on_ranks({.size = 3, .adjust = shorten_host_timeout}, [](const Group& world) {
    const Group pair = world.rank() < 2 ? world.subgroup({0, 1}) : world;
    testing::internal::CaptureStderr();
    line_up();
    if (world.rank() != 2) {
      EXPECT_TRUE(
          throws([&] { barrier_within(world, 4s); }, "Timeout", {2}, "rank 2 is alive, but not in a Colligo call"));
    }
    const std::string printed = testing::internal::GetCapturedStderr();
    if (world.rank() != 2) {
      std::array warnings{printed.find("warning: still waiting") != std::string::npos ? 1 : 0};
      EXPECT_THAT(printed, HasSubstr(warnings[0] == 1 ? "for rank 2 (host " : ""));
      pair.all_reduce(warnings);
      EXPECT_GE(warnings[0], 1);
    }
    line_up();
  });
}

TEST(Blame, AWholeJobSuspendedForLongerThanItsTimeoutsGoesOn) {
  on_ranks({.size = 4, .adjust = shorten_host_timeout}, [](const Group& world) {
    const std::optional<Group> job = world.split(world.rank() < 3 ? 0 : -1);
    line_up();
    if (!job) {
      std::this_thread::sleep_for(1s);
      for (const int signal : {SIGSTOP, SIGCONT}) {
        for (int rank = 0; rank < 3; ++rank) kill(pid_of(rank), signal);
        if (signal == SIGSTOP) std::this_thread::sleep_for(5s);
      }
      world.send(ConstBuffer(), 2);
      return;
    }
    const Work message = job->recv_async(Buffer(), 2, {.timeout = 4s});
    if (world.rank() == 2) world.recv(Buffer(), 3);
    for (int rank = 0; world.rank() == 2 && rank < 3; ++rank) job->send(ConstBuffer(), rank);
    EXPECT_EQ(caught([&] { barrier_within(*job, 4s); }).text, "");
    message.wait();
  });
}

TEST(Blame, ALiveRankThatIsSlowToAnswerAtAShortTimeoutIsNotCalledFrozen) {
  // Rank 1 is on another host, from which a pause of a second looks just like a lack of cores.
  on_ranks({.size = 2, .hosts = {0, 1}}, [](const Group& world) {
    line_up();
    if (world.rank() == 1) {
      raise(SIGSTOP);
    } else {
      await_stop(1);
      const std::jthread waker([] {
        std::this_thread::sleep_for(1200ms);
        kill(pid_of(1), SIGCONT);
      });
      EXPECT_TRUE(throws([&] { barrier_within(world, 200ms); }, "Timeout", {1}, "is alive"));
    }
    line_up();
  });
}

TEST(Blame, AWaitInAnotherGroupIsFollowedToItsCause) {
  on_ranks({.size = 4}, [](const Group& world) {
    const std::optional<Group> side = world.split(world.rank() >= 2 ? 0 : -1);
    line_up();
    if (world.rank() < 2) {
      EXPECT_TRUE(throws([&] { barrier_within(world, 1500ms); }, "Timeout", {3}, "rank 2 waits in group \"2,3\""));
    }
    if (world.rank() == 2) side->barrier();
    if (world.rank() == 3) {
      for (int rank = 0; rank < 2; ++rank) await_ends({rank});
      side->barrier();
    }
  });
}

TEST(Blame, RanksThatWaitForEachOtherInDifferentGroupsAreReportedAsThatCycle) {
  for (const bool separate_jobs : {false, true}) {
    before_init({.size = 3}, [&](const Options& options) {
      const Group world = join(options);
      Options other = options;
      other.name = "other";
      other.size = 2;
      const Group second = world.rank() == 2 ? world : separate_jobs ? join(other) : world.subgroup({0, 1});
      line_up();
      // Rank 2 only waits along with rank 0.
      const Caught got = caught([&] { barrier_within(world.rank() == 1 ? second : world, 1500ms); });
      EXPECT_EQ(got.type, "Timeout");
      EXPECT_THAT(got.text, HasSubstr("in a cycle"));
      EXPECT_EQ(got.culprits, (std::vector{0, 1})) << got.text;
      line_up();
    });
  }
}

TEST(Blame, ARankThatExitsOverAnotherGroupsErrorPassesTheBlameOn) {
  on_ranks({.size = 3}, [](const Group& world) {
    const std::optional<Group> side = world.split(world.rank() >= 1 ? 0 : -1);
    line_up();
    if (world.rank() == 1) {
      EXPECT_EQ(caught([&] { barrier_within(*side, 300ms); }).type, "Timeout");
      return;
    }
    await_ends({1});
    EXPECT_TRUE(throws([&] { world.barrier(); }, "PeerLost", {2}, "after colligo: group \"1,2\""));
  });
}

TEST(Blame, AnErrorThatARankHasGoneOnFromExcusesNothing) {
  on_ranks({.size = 3, .victims = {1}}, [](const Group& world) {
    const std::optional<Group> side = world.split(world.rank() >= 1 ? 0 : -1);
    line_up();
    if (world.rank() == 2) side->abort();
    if (world.rank() == 1) {
      EXPECT_EQ(caught([&] { side->barrier(); }).type, "Aborted");
    }
    world.barrier();
    line_up();
    if (world.rank() == 1) raise(SIGKILL);
    EXPECT_TRUE(throws([&] { world.barrier(); }, "PeerLost", {1}, "has died"));
  });
}

}  // namespace
}  // namespace colligo::test
