// Sends and receives on device memory.
#include "device/messages.hpp"

#include <csignal>

#include "device/rig.hpp"

namespace colligo::test {
namespace {

constexpr std::size_t long_message = 3 * device::Messages::least_for_vendor / sizeof(std::int32_t) + 1;

TEST_P(Route, MessagesMoveBetweenAnyTwoKindsOfMemory) {
  on_devices(GetParam(), {}, [](const Group& world, Gpu& gpu) {
    const int peer = 1 - world.rank();
    for (const std::size_t count : {std::size_t{0}, std::size_t{1}, few, std::size_t{65'537}, long_message}) {
      const std::vector<std::int32_t> from_host = pattern(count, 10 + world.rank());
      std::vector<std::int32_t> to_host(count);
      const Buffer from_device = gpu.upload(pattern(count, world.rank()));
      const std::array to_device{gpu.allocate(count + 1, Dtype::int32), gpu.allocate(count, Dtype::int32)};
      const std::array sends{world.send_async(from_device, peer), world.send_async(from_device, peer),
                             world.send_async(from_host, peer)};
      EXPECT_EQ(world.recv(to_device[0]).bytes, from_device.size_bytes());
      world.recv(to_host);
      world.recv(to_device[1]);
      for (const Work& send : sends) send.wait();
      EXPECT_TRUE(gpu.download(to_device[0].slice(0, count)) == pattern(count, peer));
      EXPECT_TRUE(to_host == pattern(count, peer));
      EXPECT_TRUE(gpu.download(to_device[1]) == pattern(count, 10 + peer));
    }
  });
}

TEST_P(Route, MessagesFollowEarlierWorkOnBothSides) {
  on_devices(GetParam(), {}, [](const Group& world, Gpu& gpu) {
    // The first message by each way also does what is done only once, some of which waits for the whole device.
    for (const std::size_t count : {few, long_message, few, long_message}) {
      const Buffer source = gpu.upload(pattern(count, world.rank()));
      const Buffer data = gpu.upload(std::vector<std::int32_t>(count));
      const std::future<void> late = delay(gpu, world.rank() == 0 ? 50ms : 150ms);
      gpu.copy(data, source);
      world.rank() == 0 ? world.send(data, 1) : static_cast<void>(world.recv(data, 0));
      EXPECT_TRUE(gpu.download(data) == pattern(count, 0));
    }
  });
}

TEST_P(Route, AMessageThatWaitsForItsStreamHoldsNeitherItsCallerNorOtherMessages) {
  on_devices(GetParam(), {}, [](const Group& world, Gpu& gpu) {
    const int peer = 1 - world.rank();
    const Buffer sent = warm_up(world, gpu);
    const Buffer received = gpu.allocate(few, Dtype::int32);
    const Hold hold(gpu.device());
    const Work receive = world.recv_async(received, peer, {.tag = 1});
    const std::vector<std::int32_t> from_host = pattern(few, 10 + world.rank());
    std::vector<std::int32_t> to_host(few);
    world.send(from_host, peer, {.tag = 1});
    world.send(from_host, peer, {.tag = 2});
    const Work send = world.send_async(sent, peer, {.tag = 3});
    world.recv(to_host, peer, {.tag = 2});
    EXPECT_EQ(to_host, pattern(few, 10 + peer));
    EXPECT_FALSE(receive.test() || send.test());
    hold.release();
    world.recv(to_host, peer, {.tag = 3});
    receive.wait();
    send.wait();
    EXPECT_EQ(to_host, pattern(few, peer));
    EXPECT_EQ(gpu.download(received), pattern(few, 10 + peer));
  });
}

TEST_P(Route, AMessageThatHasArrivedOutlivesItsSender) {
  on_devices(GetParam(), {}, [](const Group& world, Gpu& gpu) {
    const Buffer data = gpu.upload(pattern(few, world.rank()));
    line_up();
    if (world.rank() == 0) return world.send(data, 1);
    const std::future<void> late = delay(gpu, 700ms);
    world.recv(data, 0);
    EXPECT_EQ(gpu.download(data), pattern(few, 0));
  });
}

TEST_P(Route, MessagesAroundARingMixWithCollectives) {
  on_devices(GetParam(), {.size = 3}, [](const Group& world, Gpu& gpu) {
    const int next = (world.rank() + 1) % 3;
    const int previous = (world.rank() + 2) % 3;
    for (int round = 0; round < 3; ++round) {
      const Buffer sent = gpu.upload(pattern(long_message, 10 * round + world.rank()));
      const Buffer received = gpu.allocate(long_message, Dtype::int32);
      const Buffer summed = gpu.upload(pattern(few, world.rank()));
      std::vector works{world.send_async(sent, next)};
      if (world.rank() == round) works.push_back(world.all_reduce_async(summed));
      works.push_back(world.recv_async(received, previous));
      if (world.rank() != round) works.push_back(world.all_reduce_async(summed));
      for (const Work& work : works) work.wait();
      EXPECT_TRUE(gpu.download(received) == pattern(long_message, 10 * round + previous));
      EXPECT_EQ(gpu.download(summed), sum_of_patterns(few, 3));
    }
  });
}

TEST_F(Vendor, TakesOnlyLongMessagesForWhichBothRanksAllowIt) {
  if (platform().vendor == Backend::ccl) GTEST_SKIP() << "messages on Intel GPUs are always staged";
  on_devices(platform().vendor, {}, [](const Group& world, Gpu& gpu) {
    const auto goes_to_vendor = [&](std::size_t count, std::optional<Backend> backend) {
      const Buffer data = gpu.upload(pattern(count, world.rank()));
      const int before = vendor_calls(platform().vendor);
      line_up();
      world.rank() == 0 ? world.send(data, 1) : void(world.recv(data, 0, {.backend = backend}));
      EXPECT_TRUE(gpu.download(data) == pattern(count, 0));
      const bool went = vendor_calls(platform().vendor) > before;
      line_up();
      return went;
    };
    EXPECT_TRUE(goes_to_vendor(long_message, {}));
    EXPECT_FALSE(goes_to_vendor(few, {}));
    EXPECT_FALSE(goes_to_vendor(long_message, Backend::shm));
    EXPECT_TRUE(goes_to_vendor(long_message, {}));
  });
}

#ifndef __SANITIZE_THREAD__  // The rest needs ranks that are processes.

TEST_F(Vendor, ASenderThatDiesInsideTheLibraryIsNamed) {
  if (platform().vendor == Backend::ccl) GTEST_SKIP() << "messages on Intel GPUs are always staged";
  on_devices(platform().vendor, {.victims = {0}}, [](const Group& world, Gpu& gpu) {
    const Buffer data = gpu.upload(pattern(long_message, world.rank()));
    world.rank() == 0 ? world.send(data, 1) : void(world.recv(data, 0));
    line_up();
    device::vendor(platform().vendor).send = [](auto...) { return raise(SIGKILL); };
    if (world.rank() == 0) world.send(data, 1);
    EXPECT_TRUE(throws([&] { world.recv(data, 0); }, "PeerLost", {0}, "has died"));
    gpu.finish();
  });
}

TEST(Staging, AMessageBehindALongKernelOutlivesARankThatItDoesNotNeed) {
  on_devices(Backend::shm, {.size = 3, .victims = {2}}, [](const Group& world, Gpu& gpu) {
    const Buffer data = gpu.upload(pattern(few, world.rank()));
    line_up();
    if (world.rank() == 2) raise(SIGKILL);
    const std::future<void> late = delay(gpu, 2s);  // Longer than the grace.
    world.rank() == 0 ? world.send(data, 1) : void(world.recv(data, 0));
    EXPECT_EQ(gpu.download(data), pattern(few, 0));
  });
}

#endif

}  // namespace
}  // namespace colligo::test
