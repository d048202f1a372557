// Shrinking and regrowing, after real kills and stops.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <numeric>
#include <thread>

#include "comm/rendezvous.hpp"
#include "support/ranks.hpp"
#include "util/settings.hpp"

namespace colligo::test {
namespace {

void hurry(Options& /*options*/) { setenv(settings::host_timeout, "3", 1); }

/// `group` has these ranks of the job, and its collectives and messages work.
void expect_working(const Group& group, const std::vector<int>& members) {
  EXPECT_EQ(group.members(), members);
  constexpr std::size_t count = 100'000;
  auto sum = pattern(count, group.members()[group.rank()]);
  group.all_reduce(sum);
  std::vector<std::int32_t> expected(count);
  for (const int member : members)
    std::ranges::transform(expected, pattern(count, member), expected.begin(), std::plus());
  EXPECT_EQ(sum, expected);

  const std::array own{group.rank()};
  std::array before{-1};
  const Work sent = group.send_async(own, (group.rank() + 1) % group.size());
  const int source = group.recv(before).source;
  sent.wait();
  EXPECT_EQ(before[0], source);
  group.barrier();
}

TEST(Recovery, SurvivorsGoOnAfterEachOfSeveralDeathsDownToOne) {
  on_ranks({.size = 5, .victims = {0, 1, 2, 4}}, [](Group group) {
    const int me = group.rank();
    std::vector<int> left = group.members();
    line_up();
    for (const std::vector<int>& victims : {std::vector{0}, {1, 2}, {4}}) {
      if (std::ranges::count(victims, me) > 0) raise(SIGKILL);
      EXPECT_EQ(caught([&] {
                  for (;;) group.barrier();
                }).type,
                "PeerLost");
      group = group.shrink();
      for (const int victim : victims) std::erase(left, victim);
      ASSERT_EQ(group.members(), left);
      // A victim's death may reach a slower rank while that is still in here.
      const Caught got = caught([&] { expect_working(group, left); });
      EXPECT_TRUE(got.type == "nothing" || got.type == "PeerLost") << got.text;
    }
  });
}

TEST(Recovery, MoreRanksThanAreAskedAtOnceAgree) {
  const std::vector<int> victims{0, 1, 33, 63};
  on_ranks({.size = 64, .victims = victims}, [&](const Group& world) {
    std::vector<int> left = world.members();
    for (const int victim : victims) std::erase(left, victim);
    line_up();
    if (std::ranges::count(victims, world.rank()) > 0) raise(SIGKILL);
    const Group rest = world.shrink();
    EXPECT_EQ(rest.members(), left);
    rest.barrier();
  });
}

TEST(Recovery, TheStoresHostMayBeTheOneThatIsLost) {
  before_init({.size = 3, .victims = {0}}, [](Options options) {
    const auto store = options.store;
    if (options.rank == 0) store->set("at", (options.store = tcp_store({.serve = true}))->address(), 60s);
    const std::string at = store->get("at", 60s);
    if (options.rank != 0) options.store = tcp_store({.port = std::stoi(at.substr(at.rfind(':') + 1))});
    const Group world = join(options);
    line_up();
    if (world.rank() == 0) raise(SIGKILL);
    const Group rest = world.shrink();
    expect_working(rest, {1, 2});
    EXPECT_TRUE(throws([&] { rest.regrow(); }, "Error", {}, "the store cannot be reached"));
    expect_working(rest, {1, 2});
  });
}

TEST(Recovery, AllGetTheSameGroupWhenASecondRankDiesAtAnyMomentOfTheShrink) {
  for (int round = 0; round < 24; ++round) {
    const int second = 1 + round % 2;
    before_init({.size = 5, .victims = {0, second}}, [&](const Options& options) {
      Group group = join(options);
      const int me = group.rank();
      line_up();
      if (me == 0) raise(SIGKILL);
      EXPECT_EQ(caught([&] { group.barrier(); }).type, "PeerLost");
      if (me == second) {
        std::thread([&] {
          std::this_thread::sleep_for(round * round * 60us);
          kill(getpid(), SIGKILL);
        }).detach();
      }
      std::string history;
      while (std::ranges::count(group.members(), second) > 0) {
        group = group.shrink();
        history += testing::PrintToString(group.members());
        if (me == second) pause();
        if (group.size() == 4) {
          EXPECT_EQ(caught([&] { group.barrier(); }).culprits, std::vector{second - 1});
        }
      }
      expect_working(group, {3 - second, 3, 4});
      if (me == 4) options.store->set("history", history, 60s);
      EXPECT_EQ(history, options.store->get("history", 60s));
    });
  }
}

TEST(Recovery, SurvivorsLearnEachOnesLastCompletedCall) {
  on_ranks({.size = 3, .victims = {2}}, [](const Group& world) {
    world.barrier();
    world.barrier();
    line_up();
    // All post the third call, and then rank 1 alone fails to finish it.
    std::array value{1};
    const auto combine = [&](const void*, const void*, void*, std::size_t) {
      if (world.rank() != 1) return;
      await_ends({2});
      throw std::runtime_error("too late");
    };
    const Reduction sum = Reduction::custom({combine, sizeof(int), "sum"});
    std::int64_t completed = 2;
    if (world.on_one_host() && caught([&] { world.all_reduce(value, sum); }).type == "nothing") ++completed;
    if (world.rank() == 2) raise(SIGKILL);

    const Group rest = world.shrink();
    EXPECT_EQ(rest.completed_calls(), (std::vector<std::int64_t>{world.on_one_host() ? 3 : 2, 2}));
    EXPECT_EQ(rest.completed_calls()[rest.rank()], completed);
    EXPECT_TRUE(world.completed_calls().empty());
    EXPECT_TRUE(throws([&] { world.shrink(); }, "InvalidArgument", {}, "shrunk already"));
  });
}

TEST(Recovery, AFrozenRankIsLeftOutAndGetsAnErrorWhenItWakesEvenIfAllHaveExited) {
  for (const bool during_shrink : {false, true}) {
    on_ranks({.size = 3, .adjust = hurry}, [&](const Group& world) {
      line_up();
      if (world.rank() == 0) {
        if (fork() == 0) {
          await_ends({1, 2});
          kill(getppid(), SIGCONT);
          _exit(0);
        }
        raise(SIGSTOP);
        EXPECT_TRUE(throws([&] { world.shrink(); }, "Aborted", {0}, "ranks 1-2 went on without it"));
        return;
      }
      await_stop(0);
      if (!during_shrink) {
        EXPECT_TRUE(throws([&] { world.barrier(); }, "Unresponsive", {0}, "frozen"));
      }
      expect_working(world.shrink(), {1, 2});
    });
  }
}

TEST(Recovery, OnlyAMajorityGoesOn) {
  struct Case {
    int size;
    std::vector<int> frozen, killed, going_on;
  };
  const std::vector<Case> cases{{2, {1}, {}, {0}}, {4, {0, 3}, {}, {}}, {5, {4}, {0, 1}, {2, 3}}};
  for (const Case& each : cases) {
    std::vector<int> victims = each.frozen;
    victims.insert(victims.end(), each.killed.begin(), each.killed.end());
    on_ranks({.size = each.size, .victims = victims, .adjust = hurry}, [&](const Group& world) {
      line_up();
      if (std::ranges::count(each.frozen, world.rank()) > 0) raise(SIGSTOP);
      if (std::ranges::count(each.killed, world.rank()) > 0) raise(SIGKILL);
      for (const int rank : each.frozen) await_stop(rank);
      if (!each.going_on.empty()) return expect_working(world.shrink(), each.going_on);
      EXPECT_TRUE(throws([&] { world.shrink(); }, "Unresponsive", each.frozen, "no majority"));
    });
  }
}

TEST(Recovery, ASideWithoutAMajorityMayTryAgainWhenTheOthersAreBack) {
  on_ranks({.size = 4, .adjust = hurry}, [](const Group& world) {
    line_up();
    if (world.rank() % 3 == 0) {
      raise(SIGSTOP);
    } else {
      await_stop(0);
      await_stop(3);
      EXPECT_TRUE(throws([&] { world.shrink(); }, "Unresponsive", {0, 3}, "no majority"));
      world.store()->set("stranded " + std::to_string(world.rank()), "1", 60s);
      world.store()->get("stranded " + std::to_string(3 - world.rank()), 60s);
      kill(pid_of(world.rank() == 1 ? 0 : 3), SIGCONT);
    }
    line_up();
    expect_working(world.shrink(), {0, 1, 2, 3});
  });
}

TEST(Recovery, ARankThatIsElsewhereIsLeftOutThoughItIsHalfOfTheGroup) {
  on_ranks({.size = 2, .adjust = hurry}, [](const Group& world) {
    if (world.rank() == 1) {
      EXPECT_TRUE(throws([&] { world.run({.timeout = 200ms}); }, "Timeout", {0}, "not in a Colligo call"));
      expect_working(world.shrink(), {1});
    }
    line_up();
    if (world.rank() == 0) {
      EXPECT_TRUE(throws([&] { world.shrink(); }, "Aborted", {0}, "excluded"));
    }
  });
}

TEST(Recovery, ARankThatWasOnlyLateStaysAMemberThoughItIsSlowToAnswer) {
  on_ranks({.size = 3}, [](const Group& world) {
    if (world.rank() != 2) {
      EXPECT_TRUE(throws([&] { world.run({.timeout = 200ms}); }, "Timeout", {2}, "not in a Colligo call"));
    }
    line_up();
    std::jthread waker;
    if (world.rank() == 2) raise(SIGSTOP);
    if (world.rank() == 0) {
      await_stop(2);
      waker = std::jthread([late = pid_of(2)] {
        std::this_thread::sleep_for(1200ms);
        kill(late, SIGCONT);
      });
    }
    expect_working(world.shrink(), {0, 1, 2});
  });
}

TEST(Recovery, AGroupIsWholeAgainAfterAMismatch) {
  on_ranks({.size = 3}, [](const Group& world) {
    std::vector<int> data(world.rank() == 0 ? 2 : 1);
    EXPECT_EQ(caught([&] { world.all_reduce(data); }).type, "Mismatch");
    const Group again = world.shrink();
    expect_working(again, {0, 1, 2});
    EXPECT_FALSE(again.regrow(1h));
  });
}

TEST(Recovery, AProcessThatClaimsARankWhichIsNotLostIsToldSo) {
  before_init({.size = 4}, [](Options options) {
    const bool spare = options.rank == 3;
    options.size = 3;
    if (spare) {
      options.rank = 1;
      options.store->get("shrunk", 60s);
      EXPECT_TRUE(throws([&] { join(options); }, "Mismatch", {}, "is claimed twice"));
      return options.store->set("told", "1", 60s);
    }
    const Group world = join(options);
    if (world.rank() == 2) return;
    const Group pair = world.subgroup({0, 1});
    options.store->set("shrunk", "1", 60s);
    for (std::array told{0}; told[0] == 0; pair.all_reduce(told)) {
      EXPECT_FALSE(pair.regrow(100ms));
      told[0] = options.store->wait("told", 0s) ? 1 : 0;
    }
  });
}

// Ranks 3 and 4 stand by, outside the job. Both replace rank 0, but the first dies while it waits.
TEST(Recovery, AReplacementMakesTheJobWhole) {
  before_init({.size = 5, .victims = {0, 3}, .adjust = hurry}, [](Options options) {
    const int process = *options.rank;
    const auto store = options.store;
    options.size = 3;
    options.rank = process % 3 == 0 || process == 4 ? 0 : process;
    const auto await_waiting = [&](std::size_t count) {
      while (comm::waiting(*store).size() != count) std::this_thread::sleep_for(1ms);
    };

    if (process >= 3) store->get("shrunk", 60s);
    if (process == 4) {
      await_waiting(1);
      kill(pid_of(3), SIGKILL);
    }
    std::optional<Group> whole = join(options);
    if (process < 3 && store->add("joined", 1, 60s) == 3) store->set("all joined", "1", 60s);
    store->get("all joined", 60s);
    if (process == 0) raise(SIGKILL);
    if (process < 3) {
      EXPECT_TRUE(whole->newcomers().empty());
      const Group rest = whole->shrink();
      EXPECT_FALSE(rest.regrow(50ms));
      if (rest.rank() == 0) {
        store->set("shrunk", "1", 60s);
        await_waiting(2);
      }
      whole = rest.regrow(60s);
      expect_working(rest, {1, 2});
    }
    ASSERT_TRUE(whole);
    EXPECT_EQ(whole->rank(), options.rank);
    EXPECT_EQ(whole->newcomers(), std::vector{0});
    expect_working(*whole, {0, 1, 2});
  });
}

}  // namespace
}  // namespace colligo::test
