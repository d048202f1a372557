// Stuck streams, broken devices and ranks that are killed or frozen.
#include <gmock/gmock.h>

#include <csignal>
#include <thread>

#include "device/rig.hpp"
#include "util/settings.hpp"

namespace colligo::test {
namespace {

TEST_P(Route, ARankWhoseStreamIsStuckIsNamed) {
  on_devices(GetParam(), {.size = 3}, [](const Group& world, Gpu& gpu) {
    const Buffer data = gpu.upload(pattern(few, world.rank()));
    world.all_reduce(data);
    gpu.finish();
    std::optional<Hold> hold;
    if (world.rank() == 1) hold.emplace(gpu.device());
    line_up();
    // Only the stuck rank's time is short, so that on a busy machine no other rank is late.
    const Duration timeout = world.rank() == 1 ? 1s : 60s;
    EXPECT_TRUE(throws([&] { all_reduce_in_vain(world, data, timeout); }, "Timeout", {1}, "on its device"));
    if (!hold) gpu.finish();
    line_up();
  });
}

TEST_P(Route, AnAbortEndsACallThatIsUnderWay) {
  on_devices(GetParam(), {}, [](const Group& world, Gpu& gpu) {
    const Buffer data = gpu.upload(pattern(few, world.rank()));
    world.all_reduce(data);
    gpu.finish();
    if (world.rank() == 0) {
      EXPECT_TRUE(throws([&] { all_reduce_in_vain(world, data); }, "Aborted", {1}, "enough"));
      gpu.finish();
      return line_up();
    }
    const Hold hold(gpu.device());
    world.all_reduce_async(data).wait(200ms);
    world.abort("enough");
    line_up();
  });
}

TEST(Staging, NothingWritesAnOutputAfterItsCallHasFailed) {
  constexpr std::size_t many = 2'000'000;
  on_devices(Backend::shm, {}, [](const Group& world, Gpu& gpu) {
    const std::vector<std::int32_t> mark = pattern(many, 77);
    const Buffer marks = gpu.upload(mark);
    const Buffer data = gpu.upload(pattern(many, world.rank()));
    std::size_t combined = 0;
    const auto combine = [&](const void*, const void*, void*, std::size_t elements) {
      if (world.rank() == 1 && (combined += elements) > many / 4) throw std::runtime_error("halfway");
    };
    EXPECT_THAT(caught([&] {
                  world.all_reduce(data, Reduction::custom({combine, 4, "fails"}));
                }).text,
                testing::HasSubstr("halfway"));
    gpu.copy(data, marks);
    std::this_thread::sleep_for(20ms);
    EXPECT_TRUE(gpu.download(data) == mark);
  });
}

#ifndef __SANITIZE_THREAD__  // The rest needs ranks that are processes.

TEST_P(Route, AKilledRankIsNamedAndNoStreamStaysStuck) {
  on_devices(GetParam(), {.size = 3, .victims = {1}}, [](const Group& world, Gpu& gpu) {
    const Buffer data = strike_in_mid_call(GetParam(), world, gpu, 1, SIGKILL);
    EXPECT_TRUE(throws([&] { all_reduce_in_vain(world, data); }, "PeerLost", {1}, "has died"));
    gpu.finish();
  });
}

/// Rank 0, which served the store and made the vendor's id, takes `signal` with a call under way.
void go_on_without_rank_0(Backend route, int signal, const std::string& error) {
  on_devices(route, {.size = 3, .victims = {0}}, [&](const Group& world, Gpu& gpu) {
    const Buffer data = strike_in_mid_call(route, world, gpu, 0, signal);
    EXPECT_TRUE(throws([&] { all_reduce_in_vain(world, data); }, error, {0}, "rank 0"));

    // The same stream and the same memory serve the new group.
    const Group rest = world.shrink();
    ASSERT_EQ(rest.members(), (std::vector{1, 2}));
    const std::vector<std::int32_t> own = pattern(few, rest.rank());
    const std::atomic<int>* calls = route != Backend::shm ? &vendor_calls(route) : nullptr;
    for (const bool blocking : {true, false}) {
      gpu.copy(data, own);
      blocking ? rest.all_reduce(data) : rest.all_reduce_async(data).wait();
      EXPECT_EQ(gpu.download(data), sum_of_patterns(few, 2));
      world.shutdown();  // Which takes nothing from the new group.
    }
    EXPECT_TRUE(calls == nullptr || *calls == 2) << "the new group left the vendor's route";
    EXPECT_EQ(rest.error(), nullptr);
  });
}

TEST_P(Route, AJobShrinksAroundAKilledRankAndGoesOn) { go_on_without_rank_0(GetParam(), SIGKILL, "PeerLost"); }

TEST_P(Route, AJobShrinksAroundAFrozenRankAndGoesOn) {
  setenv(settings::host_timeout, "3", 1);
  go_on_without_rank_0(GetParam(), SIGSTOP, "Unresponsive");
  unsetenv(settings::host_timeout);
}

TEST(Staging, ADeviceThatBreaksOnOneRankFailsTheGroupForAll) {
  if (!platform().simulated) GTEST_SKIP() << "only the simulated device breaks on demand";
  on_devices(Backend::shm, {.size = 3}, [](const Group& world, Gpu& gpu) {
    const Buffer data = gpu.upload(pattern(500'000, world.rank()));
    if (world.rank() == 2)
      reinterpret_cast<void (*)(long)>(native("simulated_break_after", "simulated_break_after"))(5);
    EXPECT_TRUE(throws([&] { world.all_reduce(data); }, "Aborted", {2}, "cannot copy: simulated fault"));
  });
}

TEST(Staging, NoSlotIsUsedWhileASlowCopyStillNeedsIt) {
  if (!platform().simulated) GTEST_SKIP() << "only the simulated device slows down on demand";
  constexpr std::size_t many = 500'000;
  on_devices(Backend::shm, {}, [](const Group& world, Gpu& gpu) {
    for (const int direction : {1, -1}) {
      reinterpret_cast<void (*)(int)>(native("simulated_slow_down", "simulated_slow_down"))(direction);
      const Buffer summed = gpu.upload(pattern(many, world.rank()));
      const Buffer copied = gpu.upload(pattern(many, world.rank()));
      world.all_reduce(summed);
      EXPECT_TRUE(gpu.download(summed) == sum_of_patterns(many, 2));
      world.broadcast(copied, 1);
      EXPECT_TRUE(gpu.download(copied) == pattern(many, 1));
    }
  });
}

TEST(Staging, PinsLessThan8MiBAndReusesIt) {
  if (!platform().simulated) GTEST_SKIP() << "only the simulated device counts";
  on_devices(Backend::shm, {}, [](const Group& world, Gpu& gpu) {
    const Buffer data = gpu.allocate(12 << 20, Dtype::uint8);
    for (int round = 0; round < 2; ++round) world.subgroup({0, 1}).all_to_all(data, data);
    const auto pinned = reinterpret_cast<std::size_t (*)()>(native("simulated_pinned_bytes", "simulated_pinned_bytes"));
    EXPECT_GT(pinned(), 0);
    EXPECT_LT(pinned(), 8 << 20);
  });
}

#endif

}  // namespace
}  // namespace colligo::test
