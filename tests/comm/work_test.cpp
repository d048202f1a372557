#include <future>
#include <thread>

#include "support/ranks.hpp"

namespace colligo::test {
namespace {

/// Holds rank 1 back until rank 0 has run `first`, so that rank 0's calls are certainly pending in it.
void rank_0_goes_first(const Group& world, const std::function<void()>& first) {
  if (world.rank() == 1) line_up();
  first();
  if (world.rank() == 0) line_up();
}

TEST(Work, AWaitThatRunsOutFailsNothing) {
  on_ranks({.size = 2}, [](const Group& world) {
    std::array<int, 1> sum{world.rank() + 1};
    std::array<int, 1> message{world.rank() + 7};
    std::vector<Work> works;
    rank_0_goes_first(world, [&] {
      works = {world.all_reduce_async(sum),
               world.rank() == 0 ? world.recv_async(message) : world.send_async(message, 0)};
      for (const Work& work : world.rank() == 0 ? works : std::vector<Work>()) {
        EXPECT_FALSE(work.wait(0s) || work.wait(30ms) || work.test() || work.error());
      }
    });
    for (const Work& work : works) EXPECT_TRUE(work.wait(Duration::max()) && work.test());
    EXPECT_EQ(sum[0], 3);
    EXPECT_EQ(message[0], 8);
  });
}

TEST(Work, AWaiterDoesNotTakeOnALaterCall) {
  on_ranks({.size = 2}, [](const Group& world) {
    for (int round = 0; round < 300; ++round) {
      std::array<int, 1> first{round + world.rank()};
      std::array<int, 1> second{round - world.rank()};
      const Work awaited = world.all_reduce_async(first);
      Work later = world.rank() == 0 ? world.all_reduce_async(second) : Work();
      awaited.wait();
      line_up();  // Rank 0 would never get here from within the later call.
      if (world.rank() == 1) later = world.all_reduce_async(second);
      later.wait();
      ASSERT_EQ(std::pair(first[0], second[0]), std::pair(2 * round + 1, 2 * round - 1));
    }
  });
}

TEST(Work, CallbacksRunInOrderAfterTheirCalls) {
  on_ranks({.size = 2}, [](const Group& world) {
    std::vector<int> values = pattern(200, world.rank());
    std::vector<int> seen;
    Work last;
    if (world.rank() == 1) line_up();
    for (int& value : values) {
      last = world.all_reduce_async(std::span(&value, 1));
      if (world.rank() == 0) last = last.then([&] { seen.push_back(value); });
    }
    if (world.rank() == 0) line_up();
    last.wait();
    EXPECT_TRUE(world.rank() == 1 || seen == values);
    EXPECT_EQ(values[199], pattern(200, 0)[199] + pattern(200, 1)[199]);
  });
}

TEST(Work, ErrorsPassDownAChainOfCallbacks) {
  on_ranks({.size = 2}, [](const Group& world) {
    std::array<int, 1> value{};
    const Work refused = world.broadcast_async(value, 9);
    const Work skipped = refused.then([] { ADD_FAILURE() << "ran after a failure"; });
    bool told = false;
    skipped.then([&](const Work& work) { told = work.error() != nullptr; }).wait();
    EXPECT_TRUE(told);
    EXPECT_TRUE(throws([&] { skipped.wait(); }, "InvalidArgument", {}, "root 9"));
    const Work thrown = world.barrier_async().then([] { throw std::runtime_error("mine"); });
    EXPECT_TRUE(throws([&] { thrown.wait(); }, "other", {}, "mine"));
    world.barrier();

    bool ran = false;
    EXPECT_TRUE(Work().then([] {}).then([&] { ran = true; }).test() && ran);
  });
}

TEST(Work, ACallbackMayAwaitCallsAndTheirCallbacks) {
  on_ranks({.size = 2}, [](const Group& world) {
    std::array<int, 1> value{world.rank() + 1};
    // Waits as torch's hooks do: on a future that only another callback fulfils.
    const std::function<void(int)> descend = [&](int depth) {
      world.all_reduce(value);
      if (depth == 0) return;
      std::promise<void> done;
      if (world.rank() == 1) std::this_thread::sleep_for(10ms);
      const Work inner = world.all_reduce_async(value).then([&] {
        descend(depth - 1);
        done.set_value();
      });
      done.get_future().wait();
      inner.wait();
    };
    Work outer;
    rank_0_goes_first(world, [&] { outer = world.barrier_async().then([&] { descend(3); }); });
    outer.wait();
    EXPECT_EQ(value[0], 3 << 6);
  });
}

TEST(Work, TheOwnerIsHeldUntilTheCallIsComplete) {
  on_ranks({.size = 2}, [](const Group& world) {
    std::weak_ptr<std::vector<int>> watched;
    Work work;
    rank_0_goes_first(world, [&] {
      const auto data = std::make_shared<std::vector<int>>(pattern(100'000, world.rank()));
      watched = data;
      work = world.start({.kind = Kind::all_reduce, .output = *data, .input = *data, .owner = data});
    });
    work.wait();
    world.shutdown();
    EXPECT_TRUE(watched.expired());
  });
}

TEST(Work, TheLastHandleMayGoOnAnyOfTheGroupsThreads) {
  on_ranks({.size = 2}, [](const Group& world) {
    for (const int holder : {0, 1, 2}) {
      std::array<int, 1> value{world.rank() + 1};
      std::promise<void> released;
      auto group = std::shared_ptr<Group>(new Group(world.subgroup({0, 1})), [&](const Group* last) {
        delete last;
        released.set_value();
      });
      rank_0_goes_first(world, [&] {
        if (holder == 0) group->start({.kind = Kind::broadcast, .output = value, .root = 1, .owner = group});
        if (holder == 1) group->broadcast_async(value, 1).then([group] {});
        if (holder == 2 && world.rank() == 0) group->recv_async(value, 1, {.owner = group});
        if (holder == 2 && world.rank() == 1) group->send(value, 0);
        group.reset();
      });
      released.get_future().wait();
      EXPECT_EQ(value[0], 2);
    }
  });
}

TEST(Work, TheLastHandleMayGoInTheMiddleOfACall) {
  on_ranks({.size = 2, .hosts = {0, 0}}, [](const Group& world) {
    auto group = std::make_shared<std::optional<Group>>(world.subgroup({0, 1}));
    auto values = pattern(200'000, 1);
    std::promise<void> started;
    const auto drop = [group, ready = started.get_future().share()](int left, int right) {
      if (*group) ready.wait();
      group->reset();
      return left + right;
    };
    const Work work = (*group)->all_reduce_async(values, Reduction::custom<int>(drop, "drop"));
    started.set_value();
    work.wait();
    EXPECT_EQ(values.back(), 2 * pattern(200'000, 1).back());
    std::this_thread::sleep_for(200ms);  // The group ends on a thread of its own.
  });
}

TEST(Work, ShutdownFinishesWhatIsQueued) {
  on_ranks({.size = 2}, [](const Group& world) {
    auto values = pattern(100, world.rank());
    std::atomic<int> callbacks = 0;
    rank_0_goes_first(world, [&] {
      for (int& value : values) world.broadcast_async(std::span(&value, 1), 1).then([&] { ++callbacks; });
    });
    {
      const std::jthread other([&] { world.shutdown(); });
      world.shutdown();
    }
    EXPECT_EQ(values, pattern(100, 1));
    EXPECT_EQ(callbacks, 100);
    EXPECT_TRUE(throws([&] { world.barrier_async().wait(); }, "Aborted", {}, "shut down"));
  });
}

TEST(Works, AShortCallThatNobodyWaitsForIsMadeHoweverLongTheGroupHasBeenIdle) {
  on_ranks({.size = 2}, [](const Group& world) {
    int round = 0;
    for (const Duration pause : {0ms, 0ms, 1ms, 2ms, 5ms, 999ms, 1001ms, 0ms}) {
      std::vector<std::int32_t> data = pattern(4, ++round + world.rank());
      std::vector<std::int32_t> message = pattern(50'000, round + world.rank());  // Too long to go eagerly.
      std::this_thread::sleep_for(pause);
      if (world.rank() == 0) {
        const std::array works{world.broadcast_async(data, 0), world.recv_async(message)};
        line_up();  // Not in the library, so only its own threads can serve rank 1.
        wait_all(works);
      } else {
        world.broadcast(data, 0);
        world.send(message, 0);
        line_up();
      }
      EXPECT_EQ(data, pattern(4, round));
      EXPECT_EQ(message, pattern(50'000, round + 1));
    }
  });
}

}  // namespace
}  // namespace colligo::test
