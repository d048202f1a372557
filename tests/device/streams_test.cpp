// What a call waits for, and what waits for it.
#include <future>
#include <thread>

#include "device/rig.hpp"

namespace colligo::test {
namespace {

std::shared_ptr<const void> owner_that_sets(std::atomic<bool>& released) {
  return {&released, [](std::atomic<bool>* flag) { *flag = true; }};
}

TEST_P(Route, ACallFollowsEarlierWorkAndLaterWorkFollowsIt) {
  on_devices(GetParam(), {}, [](const Group& world, Gpu& gpu) {
    const Buffer source = warm_up(world, gpu);
    const Buffer zeros = gpu.upload(std::vector<std::int32_t>(few));
    const Buffer data = gpu.allocate(few, Dtype::int32);
    const Buffer seen = gpu.allocate(few, Dtype::int32);
    const auto look = [&] { gpu.copy(seen, data); };
    const std::vector<std::function<void()>> ways{
        [&] { world.all_reduce(data), look(); },
        [&] { world.barrier_async(), world.all_reduce(data), look(); },
        [&] { world.all_reduce_async(data).wait(), look(); },
        [&] { world.all_reduce_async(data).wait(60s), look(); },
        [&] { eventually([work = world.all_reduce_async(data)] { return work.test(); }), look(); },
        [&] { world.all_reduce_async(data).then([&](const Work&) { look(); }).wait(); },
    };
    for (const auto& way : ways) {
      gpu.copy(data, zeros);
      gpu.finish();
      // Rank 1's input comes late, and so does rank 0's result.
      const std::future<void> late = world.rank() == 1 ? delay(gpu) : std::future<void>();
      gpu.copy(data, source);
      way();
      EXPECT_EQ(gpu.download(seen), sum_of_patterns(few, 2)) << "way " << &way - ways.data();
    }
  });
}

TEST_P(Route, ACallDoesNotWaitForWorkThatCameAfterIt) {
  on_devices(GetParam(), {}, [](const Group& world, Gpu& gpu) {
    const Buffer data = warm_up(world, gpu);
    std::atomic<bool> moved = false;
    if (world.rank() == 1) line_up();  // So that rank 0's call cannot run before its stream is stopped.
    const Work work =
        world.start({.kind = Kind::all_reduce, .output = data, .input = data, .owner = owner_that_sets(moved)});
    {
      const Hold hold(gpu.device());
      const device::Event after_hold = gpu.record();
      if (world.rank() == 0) line_up();
      EXPECT_TRUE(eventually([&] { return moved.load(); }));
      EXPECT_FALSE(gpu.driver().reached(after_hold));
    }
    work.wait();
    EXPECT_EQ(gpu.download(data), sum_of_patterns(few, 2));
  });
}

TEST_P(Route, TheStreamRunsOnUntilTheResultIsAskedFor) {
  on_devices(GetParam(), {}, [](const Group& world, Gpu& gpu) {
    const Buffer data = warm_up(world, gpu);
    std::optional<Hold> hold;
    if (world.rank() == 1) hold.emplace(gpu.device());
    const Work work = world.all_reduce_async(data);
    std::this_thread::sleep_for(50ms);
    if (world.rank() == 0) gpu.finish();
    line_up();
    hold.reset();
    work.wait();
    EXPECT_EQ(gpu.download(data), sum_of_patterns(few, 2));
  });
}

TEST_P(Route, TheOwnerIsKeptUntilTheDataHasMovedAndOnlyStagingHoldsTheHost) {
  on_devices(GetParam(), {}, [](const Group& world, Gpu& gpu) {
    const Buffer data = warm_up(world, gpu);
    std::atomic<bool> released = false;
    const Hold hold(gpu.device());
    const Work work =
        world.start({.kind = Kind::all_reduce, .output = data, .input = data, .owner = owner_that_sets(released)});
    EXPECT_EQ(work.wait(staged() ? 50ms : 30s), !staged());
    std::this_thread::sleep_for(50ms);
    EXPECT_FALSE(released);
    hold.release();
    EXPECT_TRUE(eventually([&] { return released.load(); }));
    work.wait();
    EXPECT_EQ(gpu.download(data), sum_of_patterns(few, 2));
  });
}

TEST_F(Vendor, AStagedCallFollowsAnEarlierOneThatIsStillOnTheDevice) {
  on_devices(platform().vendor, {}, [](const Group& world, Gpu& gpu) {
    const Buffer data = warm_up(world, gpu);
    const Gpu other_stream(world.rank());
    const Buffer same(data.data, few, Dtype::int32, other_stream.device());
    const std::future<void> late = delay(gpu);
    const Work first = world.all_reduce_async(data);
    world.run({.kind = Kind::all_reduce, .output = same, .input = same, .backend = Backend::shm});
    first.wait();
    std::vector<std::int32_t> expected = sum_of_patterns(few, 2);
    for (std::int32_t& value : expected) value *= 2;
    EXPECT_EQ(gpu.download(data), expected);
  });
}

TEST_P(Route, ARankThatFinishesAndLeavesFirstHarmsNobody) {
  on_devices(GetParam(), {}, [](const Group& world, Gpu& gpu) {
    const Buffer data = warm_up(world, gpu);
    const std::future<void> late = world.rank() == 1 ? delay(gpu, 1500ms) : std::future<void>();
    world.broadcast(data, 0);
    world.shutdown();
    EXPECT_EQ(gpu.download(data), pattern(few, 0));
    EXPECT_EQ(world.error(), nullptr);
  });
}

TEST_P(Route, AnOwnerMayHoldTheGroupsLastHandle) {
  on_devices(GetParam(), {}, [](const Group& world, Gpu& gpu) {
    const Buffer data = gpu.upload(pattern(few, world.rank()));
    std::atomic<bool> released = false;
    {
      const Group pair = world.subgroup({0, 1});
      warm_up(pair, gpu);
      const std::future<void> late = delay(gpu);
      const auto owner =
          std::make_shared<std::pair<std::shared_ptr<const void>, Group>>(owner_that_sets(released), pair);
      pair.run({.kind = Kind::all_reduce, .output = data, .input = data, .owner = owner});
    }
    EXPECT_TRUE(eventually([&] { return released.load(); }));
    EXPECT_EQ(gpu.download(data), sum_of_patterns(few, 2));
  });
}

}  // namespace
}  // namespace colligo::test
