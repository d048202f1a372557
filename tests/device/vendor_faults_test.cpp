// Failures inside a vendor's library, and ranks that are lost or leave while it works.
#include <unistd.h>

#include <gmock/gmock.h>

#include <csignal>
#include <thread>

#include "device/rig.hpp"
#include "util/settings.hpp"
#include "vendor/tables.hpp"

#ifndef __SANITIZE_THREAD__  // These need ranks that are processes.

namespace colligo::test {
namespace {

/// The tests of what only NCCL and RCCL have.
class Nccl : public testing::Test {
  void SetUp() override {
    if (platform().type == DeviceType::xpu) GTEST_SKIP() << "neither NCCL nor RCCL serves this device";
  }

 protected:
  static plugin::NcclFunctions& library() {
    return static_cast<plugin::NcclFunctions&>(device::vendor(platform().vendor));
  }
};

TEST_F(Vendor, ARankThatExitsWithAStaticGroupFirstDoesItsPart) {
  on_devices(platform().vendor, {}, [](const Group& world, Gpu& gpu) {
#ifdef __SANITIZE_ADDRESS__
    // A process that exits leaves its communicator to the system, which the leak check that would follow reports.
    std::atexit([] { _exit(0); });
#endif
    static const Group pair = world.subgroup({0, 1});
    const Buffer data = warm_up(pair, gpu);
    if (world.rank() == 1) {
      std::thread([hold = std::make_unique<Hold>(gpu.device())] { std::this_thread::sleep_for(300ms); }).detach();
      pair.all_reduce(data);
      std::exit(0);
    }
    pair.all_reduce(data);
    EXPECT_EQ(gpu.download(data), sum_of_patterns(few, 2));
    EXPECT_EQ(pair.error(), nullptr);
  });
}

TEST_F(Nccl, ARankKilledWhileItConnectsIsNamed) {
  on_devices(platform().vendor, {.victims = {1}}, [](const Group& world, Gpu& gpu) {
    if (world.rank() == 1) library().init_rank = [](auto...) { return raise(SIGKILL); };
    EXPECT_TRUE(throws([&] { world.all_reduce(gpu.upload(pattern(few, 0))); }, "PeerLost", {1}, "has died"));
  });
}

TEST_F(Nccl, ALaunchThatWaitsForADeadRankEndsWithoutItsCommunicatorBeingFreedUnderIt) {
  on_devices(platform().vendor, {.victims = {1}}, [](const Group& world, Gpu& gpu) {
    if (world.rank() == 1) library().all_reduce = [](auto...) { return raise(SIGKILL); };
    const Buffer data = gpu.upload(pattern(few, 0));
    EXPECT_TRUE(throws([&] { all_reduce_in_vain(world, data); }, "PeerLost", {1}, "has died"));
    gpu.finish();
  });
}

TEST_F(Nccl, ShutdownEndsThoughARankDiesInsteadOfDestroyingItsCommunicator) {
  on_devices(platform().vendor, {.victims = {1}}, [](const Group& world, Gpu& gpu) {
    const Buffer data = warm_up(world, gpu);
    if (world.rank() == 1)
      library().destroy = [](auto...) { return std::this_thread::sleep_for(200ms), raise(SIGKILL); };
    world.all_reduce(data);
    world.shutdown();
    EXPECT_EQ(gpu.download(data), sum_of_patterns(few, 2));
  });
}

TEST_F(Nccl, AFailureOnOneRankFailsTheGroupForAllWithItsOwnTextAndNoOlderOne) {
  for (const bool warned_earlier : {false, true}) {
    on_devices(platform().vendor, {}, [&](const Group& world, Gpu& gpu) {
      static const auto fail_with_a_warning = [] { return library().destroy_op(device::VendorOp::sum, nullptr); };
      const Buffer data = warm_up(world, gpu);
      line_up();
      if (warned_earlier) fail_with_a_warning();
      if (world.rank() == 1 && warned_earlier) library().all_reduce = [](auto...) { return 4; };
      if (world.rank() == 1 && !warned_earlier) library().all_reduce = [](auto...) { return fail_with_a_warning(); };
      EXPECT_TRUE(throws([&] { all_reduce_in_vain(world, data); }, "Aborted", {1}, "nvalid argument"));
      const std::string text = caught([&] { world.barrier(); }).text;
      EXPECT_EQ(text.find("builtin") == std::string::npos, warned_earlier) << text;
      gpu.finish();
    });
  }
}

TEST_F(Nccl, InAJobThatSurvivesFailuresACallThatFailsDoesNotReturn) {
  setenv(settings::on_failure, "restart", 1);
  on_devices(platform().vendor, {.size = 3, .victims = {1}}, [](const Group& world, Gpu& gpu) {
    const Buffer data = warm_up(world, gpu);
    if (world.rank() == 1) library().all_reduce = [](auto...) { return raise(SIGKILL); };
    const auto call = [&] { world.rank() == 0 ? world.all_reduce(data) : world.all_reduce_async(data).wait(); };
    EXPECT_TRUE(throws(call, "PeerLost", {1}, "has died"));
  });
  unsetenv(settings::on_failure);
}

TEST_F(Nccl, ACallThatReturnedAndThenFailedIsNotAmongTheCompletedOnes) {
  on_devices(platform().vendor, {.size = 3, .victims = {1}}, [](const Group& world, Gpu& gpu) {
    const Buffer data = strike_in_mid_call(platform().vendor, world, gpu, 1, SIGKILL);
    EXPECT_TRUE(throws([&] { all_reduce_in_vain(world, data); }, "PeerLost", {1}, "has died"));
    EXPECT_THAT(world.shrink().completed_calls(), testing::ElementsAre(1, 1));
  });
}

}  // namespace
}  // namespace colligo::test

#endif
