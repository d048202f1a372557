// Real signals, real exits and real forks.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "fault/local_liveness.hpp"
#include "support/ranks.hpp"
#include "util/deadline.hpp"

namespace colligo::test {
namespace {

void expect_lost_within_a_second(const std::function<void()>& call, const std::vector<int>& culprits,
                                 const std::string& part = "has died") {
  const Deadline second(1s);
  EXPECT_TRUE(throws(call, "PeerLost", culprits, part));
  EXPECT_FALSE(second.passed());
}

/// A sum that signals its own process in the middle of a long all_reduce. Of all ranks, 0 sums on any hosts.
Reduction sum_until(bool victim, int signal) {
  const auto combine = [victim, signal, calls = 0](const void*, const void*, void*, std::size_t) mutable {
    if (victim && ++calls == 3) raise(signal);
  };
  return Reduction::custom({combine, sizeof(int), "sum"});
}

TEST(Faults, AKilledRankIsNamedWhateverTheOthersAreDoing) {
  using Wait = std::function<void(const Group&, std::vector<int>&)>;
  const std::vector<Wait> waits{
      [](auto& world, auto&) { world.barrier(); },
      [](auto& world, auto& data) { world.broadcast_async(data, 1).then([] {}).wait(); },
      [](auto& world, auto& data) { world.recv(data, 0); },
      [](auto& world, auto& data) { world.send(data, 0); },
      [](auto& world, auto&) {
        world.subgroup({0, 1, 2});
      },
      [](auto& world, auto&) { world.split(0); },
      // Rank 2 waits for a neighbour who is only waiting.
      [](auto& world, auto& data) { world.recv(data, world.rank() - 1); },
  };
  for (const Wait& wait : waits) {
    on_ranks({.size = 3, .victims = {0}}, [&](const Group& world) {
      std::vector<int> data(1 << 20);
      line_up();
      if (world.rank() == 0) {
        std::this_thread::sleep_for(30ms);
        raise(SIGKILL);
      }
      expect_lost_within_a_second([&] { wait(world, data); }, {0}, "rank 0 (host ");
    });
  }
}

TEST(Faults, ARankKilledInMidCollectiveIsNamed) {
  on_ranks({.size = 4, .victims = {0}}, [](const Group& world) {
    std::vector<int> data(4 << 20);
    line_up();
    expect_lost_within_a_second([&] { world.all_reduce(data, sum_until(world.rank() == 0, SIGKILL)); }, {0});
  });
}

TEST(Faults, AllKilledRanksAreNamedAndAGroupWithoutThemLivesOn) {
  on_ranks({.size = 4, .victims = {0, 2}}, [](const Group& world) {
    const Group pair = *world.split(world.rank() % 2);
    line_up();
    if (world.rank() % 2 == 0) raise(SIGKILL);
    await_ends({0, 2});
    expect_lost_within_a_second([&] { world.barrier(); }, {0, 2});
    std::array<int, 1> value{world.rank()};
    pair.subgroup({1, 0}).all_reduce(value);
    EXPECT_EQ(value[0], 4);
  });
}

TEST(LocalLiveness, AllWhoLookAtOnceSeeADeath) {
  for (int round = 0; round < 50; ++round) {
    const Descriptor memory = shm::create_memory(fault::LocalLiveness::bytes_for(2));
    const shm::Segment local_ranks = shm::map_memory(memory);
    fault::LocalLiveness::format(local_ranks, 2);
    const pid_t victim = fork();
    if (victim == 0) {
      const fault::LocalLiveness seated(shm::map_memory(memory), {{}, {}}, 1);
      raise(SIGKILL);
    }
    ASSERT_EQ(waitpid(victim, nullptr, 0), victim);

    const fault::LocalLiveness liveness(local_ranks, {{}, {}}, 0);
    std::atomic<int> ready = 0;
    const auto look = [&] {
      for (++ready; ready < 2;) continue;
      return liveness.presence(1);
    };
    auto other = std::async(std::launch::async, look);
    ASSERT_EQ(look(), fault::Presence::ended);
    ASSERT_EQ(other.get(), fault::Presence::ended);
  }
}

TEST(Faults, ADeathIsSeenWhileTheDeadRanksChildLives) {
  on_ranks({.size = 2, .victims = {1}}, [](const Group& world) {
    if (world.rank() == 1 && fork() == 0) {
      std::this_thread::sleep_for(1500ms);
      _exit(0);
    }
    line_up();
    if (world.rank() == 1) raise(SIGKILL);
    expect_lost_within_a_second([&] { world.barrier(); }, {1});
  });
}

TEST(Faults, AStoppedRankIsNamedAtTheTimeout) {
  on_ranks({.size = 3, .victims = {0}}, [](const Group& world) {
    std::vector<int> data(4 << 20);
    const Call call{Kind::all_reduce, data, data, sum_until(world.rank() == 0, SIGSTOP), 0, 1s};
    line_up();
    EXPECT_TRUE(throws([&] { world.run(call); }, "Unresponsive", {0}, ") is frozen or cut off"));
  });
}

TEST(Faults, ARankThatIsStoppedAndResumedHarmsNobody) {
  on_ranks({.size = 2}, [](const Group& world) {
    std::array<int, 1> pid{getpid()};
    world.broadcast(pid, 1);
    auto data = pattern(1 << 20, world.rank());
    const Work work = world.broadcast_async(data, 1);
    for (int i = 0; world.rank() == 0 && i < 3; ++i) {
      kill(pid[0], SIGSTOP);
      work.wait(50ms);
      kill(pid[0], SIGCONT);
    }
    world.barrier();
    EXPECT_EQ(data, pattern(1 << 20, 1));
  });
}

TEST(Faults, ARankThatFinishesAndExitsFirstHarmsNobody) {
  for (int round = 0; round < 30; ++round) {
    on_ranks({.size = 4}, [&](const Group& world) {
      auto data = pattern(1 + 20'000 * round, world.rank());
      world.broadcast(data, 0);
      if (world.rank() == 0) {
        world.send(std::span(data).first(1), 1);
        _exit(0);
      }
      EXPECT_EQ(data, pattern(data.size(), 0));
      if (world.rank() == 1) world.recv(data, 0);
      if (world.rank() > 1) world.subgroup({3, 2}).barrier();
    });
  }
}

TEST(Faults, ARankThatLeavesTooEarlyIsNamed) {
  on_ranks({.size = 3}, [](const Group& world) {
    if (world.rank() == 2) world.shutdown();
    line_up();
    if (world.rank() != 2) expect_lost_within_a_second([&] { world.barrier(); }, {2}, "has left the group");
    line_up();
  });
}

TEST(Faults, ExitWithWorkInFlightAndNoShutdownIsClean) {
  on_ranks({.size = 3}, [](const Group& world) {
    std::vector<int> data(1 << 18);
    std::array<int, 1> never{};
    world.recv_async(never);
    for (int i = 0; i < 100; ++i) world.all_reduce_async(data).then([] {});
    std::exit(0);
  });
}

TEST(Faults, AChildForkedInMidCollectiveNeitherUsesNorHarmsTheGroup) {
  before_init({.size = 2}, [](const Options& options) {
    std::optional<Group> world = join(options);
    const int rank = world->rank();
    auto data = pattern(1 << 20, rank);
    if (rank == 1) line_up();
    const Work first = world->broadcast_async(data, 1);
    for (int round = 0; round < 10; ++round) {
      const Work work = round == 0 ? first : world->all_reduce_async(data, Op::max);
      const pid_t child = fork();
      if (child == 0) {
        const auto refuses = [](const std::function<void()>& use) {
          return throws(use, "InvalidArgument", {}, "forked");
        };
        const bool refused = refuses([&] { world->barrier(); }) && refuses([&] { world->send(data, 0); }) &&
                             (work.test() || refuses([&] { work.wait(); }));
        world->abort();
        world->shutdown();
        world.reset();
        _exit(refused ? 0 : 1);
      }
      int status = -1;
      waitpid(child, &status, 0);
      EXPECT_EQ(status, 0);
      if (rank == 0 && round == 0) line_up();
      work.wait();
      EXPECT_EQ(data, pattern(1 << 20, 1));
    }
  });
}

}  // namespace
}  // namespace colligo::test
