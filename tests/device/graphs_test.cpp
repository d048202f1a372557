// Calls that are captured in a CUDA or HIP graph.
#include <csignal>
#include <set>
#include <thread>

#include "device/rig.hpp"

namespace colligo::test {
namespace {

class Capture : public testing::Test {
  void SetUp() override {
    if (platform().type == DeviceType::xpu) GTEST_SKIP() << "the rig cannot record a SYCL graph";
  }
};

TEST_F(Capture, EachReplayWorksOnTheDataOfItsTime) {
  on_devices(platform().vendor, {}, [](const Group& world, Gpu& gpu) {
    const Buffer input = warm_up(world, gpu);
    const Buffer sum = gpu.upload(std::vector<std::int32_t>(few));
    const Buffer gathered = gpu.allocate(2 * few, Dtype::int32);
    world.all_gather(gathered, input);
    const Graph graph(gpu, [&] {
      world.all_reduce(sum, input);
      world.all_gather_async(gathered, sum).wait();
    });
    EXPECT_EQ(gpu.download(sum), std::vector<std::int32_t>(few)) << "the capture ran the call";

    for (int round = 1; round <= 3; ++round) {
      const std::vector<std::int32_t> own = pattern(few, 10 * round + world.rank());
      std::vector<std::int32_t> expected = pattern(few, 10 * round);
      std::ranges::transform(expected, pattern(few, 10 * round + 1), expected.begin(), std::plus());
      gpu.copy(input, own);
      graph.replay();
      EXPECT_EQ(gpu.download(gathered.slice(0, few)), expected);
      EXPECT_EQ(gpu.download(gathered.slice(few, few)), expected);
      world.all_reduce(input);
      EXPECT_EQ(gpu.download(input), expected);
    }
  });
}

TEST_F(Capture, AReplayDoesNotOvertakeAnEarlierAsynchronousCall) {
  on_devices(platform().vendor, {}, [](const Group& world, Gpu& gpu) {
    const Buffer replayed = warm_up(world, gpu);
    const Buffer earlier = gpu.upload(pattern(few / 2, world.rank()));
    const Graph graph(gpu, [&] { world.all_reduce(replayed); });
    const int before = vendor_calls(platform().vendor);
    if (world.rank() == 1) std::this_thread::sleep_for(100ms);
    const Work work = world.all_reduce_async(earlier);
    ASSERT_GT(vendor_calls(platform().vendor), before);
    work.wait();
    graph.replay();
    EXPECT_EQ(gpu.download(replayed), sum_of_patterns(few, 2));
    EXPECT_EQ(gpu.download(earlier), sum_of_patterns(few / 2, 2));
  });
}

TEST_F(Capture, CapturedCallsShareNoScratchMemory) {
  if (platform().type != DeviceType::cuda) GTEST_SKIP() << "only CUDA's GPUs reduce floats as keys";
  on_devices(platform().vendor, {}, [](const Group& world, Gpu& gpu) {
    static thread_local std::set<const void*>* scratch = nullptr;
    std::set<const void*> seen;
    scratch = &seen;
    auto& all_reduce = device::vendor(platform().vendor).all_reduce;
    static const auto original = all_reduce;
    line_up();
    if (world.rank() == 0) {
      all_reduce = [](const void* in, auto... rest) { return scratch->insert(in), original(in, rest...); };
    }
    line_up();
    const Buffer data = gpu.upload(std::vector{1.F + static_cast<float>(world.rank()), -1.F});
    const auto reduce = [&] { world.all_reduce(data, Op::max); };
    reduce();
    const Graph graph(gpu, [&] { reduce(), reduce(); });
    graph.replay();
    EXPECT_EQ(gpu.download<float>(data), (std::vector{2.F, -1.F}));
    line_up();
    if (world.rank() != 0) return;
    all_reduce = original;
    EXPECT_EQ(seen.size(), 3);
  });
}

TEST_F(Capture, CallsAreComparedAsTheyAreCaptured) {
  on_devices(platform().vendor, {.size = 3}, [](const Group& world, Gpu& gpu) {
    const Buffer data = warm_up(world, gpu).slice(0, world.rank() == 2 ? 99 : few);
    const Graph graph(gpu, [&] { EXPECT_TRUE(throws([&] { world.all_reduce(data); }, "Mismatch", {2}, "int32[99]")); });
  });
}

TEST_F(Capture, ARankThatRunsWhatTheOthersCaptureIsNamed) {
  on_devices(platform().vendor, {.size = 3}, [](const Group& world, Gpu& gpu) {
    const Buffer data = warm_up(world, gpu);
    const auto call = [&] {
      EXPECT_TRUE(throws([&] { world.all_reduce(data); }, "Mismatch", {1}, "runs the call now"));
    };
    world.rank() == 1 ? call() : void(Graph(gpu, call));
  });
}

TEST_F(Capture, WhatGoesThroughTheHostIsRefusedAndSpoilsNothing) {
  on_devices(Backend::shm, {}, [](const Group& world, Gpu& gpu) {
    const Buffer data = warm_up(world, gpu);
    const Graph graph(gpu, [&] {
      expect_refused(world, data, "graph capture takes only");
      const Call bitwise{Kind::all_reduce, data, data, Op::bit_xor, 0, {}, platform().vendor};
      EXPECT_TRUE(throws([&] { world.run(bitwise); }, "InvalidArgument", {}, "would be staged"));
    });
    world.all_reduce(data);
    EXPECT_EQ(gpu.download(data), sum_of_patterns(few, 2));
  });
}

#ifndef __SANITIZE_THREAD__  // This needs ranks that are processes.

TEST_F(Capture, AReplayThatWaitsForADeadRankEndsAndTheRankIsNamed) {
  on_devices(platform().vendor, {.victims = {1}}, [](const Group& world, Gpu& gpu) {
    const Buffer data = warm_up(world, gpu);
    const Graph graph(gpu, [&] { world.all_reduce(data); });
    line_up();
    if (world.rank() == 1) raise(SIGKILL);
    graph.replay();
    gpu.finish();
    EXPECT_TRUE(throws([&] { world.barrier(); }, "PeerLost", {1}, "has died"));
  });
}

#endif

}  // namespace
}  // namespace colligo::test
