#include <thread>

#include "support/ranks.hpp"

namespace colligo::test {
namespace {

constexpr std::size_t long_count = 300'000;  // Too long to travel before it is asked for.

TEST(Messages, OfAnySizeArriveInOrderPerSenderAndTag) {
  for (const int size : {1, 2, 3, 9}) {
    shm::Tuning tuning = shm::Tuning::choose(size, {.slow_rewrites = size % 2 == 1, .is_amd = size > 2});
    if (size != 3) tuning.least_single_copy = 1;
    on_ranks({.size = size, .tuning = tuning}, [](const Group& world) {
      constexpr int tags = 3;
      const int each = 36 / world.size();
      const auto message = [](int from, int to, int tag, int index) {
        const int seed = ((from * 16 + to) * tags + tag) * 64 + index;
        const std::array<std::size_t, 7> counts{0, 1, 9, 1000, 8184, 32'760, 70'000};
        return pattern(counts[seed * 5UL % counts.size()] + index % 2, seed);
      };
      // Sends go out index by index; receives are posted tag by tag, last tag first.
      std::vector<Work> sends;
      for (int index = 0; index < each; ++index) {
        for (int slot = 0; slot < tags * world.size(); ++slot) {
          const auto data = std::make_shared<std::vector<int>>(message(world.rank(), slot / tags, slot % tags, index));
          sends.push_back(world.send_async(*data, slot / tags, {.tag = slot % tags - 1, .owner = data}));
        }
      }
      std::vector<int> buffer(70'001);
      for (int tag = tags - 1; tag >= 0; --tag) {
        std::vector<int> next(world.size());
        for (int i = 0; i < each * world.size(); ++i) {
          const int wanted = tag == 1 ? any_source : i % world.size();
          const auto [source, bytes, got_tag] = world.recv(buffer, wanted, {.tag = tag - 1});
          ASSERT_EQ(got_tag, tag - 1);
          ASSERT_TRUE(wanted == any_source || source == wanted);
          ASSERT_TRUE(std::ranges::equal(std::span(buffer).first(bytes / sizeof(int)),
                                         message(source, world.rank(), tag, next.at(source)++)));
        }
      }
      for (const Work& send : sends) send.wait();
    });
  }
}

TEST(Messages, MoveWithoutAWaitEvenIfTheHandleIsDropped) {
  on_ranks({.size = 2}, [](const Group& world) {
    const auto sent = pattern(long_count, world.rank());
    std::vector<int> received(long_count);
    world.send_async(sent, 1 - world.rank());
    const Work recv = world.recv_async(received);
    while (!recv.test()) std::this_thread::sleep_for(1ms);
    EXPECT_EQ(recv.received().source, 1 - world.rank());
    EXPECT_EQ(received, pattern(long_count, 1 - world.rank()));
    line_up();
  });
}

TEST(Messages, MoveWhileACollectiveWaits) {
  on_ranks({.size = 2}, [](const Group& world) {
    auto data = pattern(long_count, world.rank());
    if (world.rank() == 0) world.send_async(data, 1);
    if (world.rank() == 1) world.recv(data, 0);
    world.barrier();
    EXPECT_EQ(data, pattern(long_count, 0));
  });
}

TEST(Messages, TenThousandAreReceivedInReverse) {
  on_ranks({.size = 2}, [](const Group& world) {
    constexpr int count = 10'000;
    constexpr std::size_t length = 50;
    const auto sent = pattern(count * length, world.rank());
    std::vector<int> received(sent.size());
    std::vector<Work> works;
    works.reserve(2UL * count);
    for (int i = 0; i < count; ++i) {
      works.push_back(world.send_async(std::span(sent).subspan(i * length, length), 1 - world.rank(), {.tag = i}));
    }
    for (int i = count - 1; i >= 0; --i) {
      works.push_back(world.recv_async(std::span(received).subspan(i * length, length), any_source, {.tag = i}));
    }
    for (const Work& work : works) work.wait();
    EXPECT_EQ(received, pattern(count * length, 1 - world.rank()));
  });
}

TEST(Messages, ThatDoNotFitAreRefusedAndKept) {
  on_ranks({.size = 2}, [](const Group& world) {
    for (const std::size_t count : {std::size_t{4}, long_count}) {
      std::vector<int> data = pattern(count, world.rank());
      if (world.rank() == 0) {
        line_up();
        world.send(data, 1);
        continue;
      }
      const Work early = world.recv_async(std::span(data).first(3), 0);
      line_up();
      EXPECT_TRUE(throws([&] { early.wait(); }, "InvalidArgument", {}, "from rank 0 is longer than the buffer"));
      EXPECT_TRUE(throws([&] { world.recv(Buffer(data.data(), count, Dtype::float32)); }, "InvalidArgument", {},
                         "is int32, but the buffer is float32"));
      EXPECT_EQ(data, pattern(count, 1));
      world.recv(std::as_writable_bytes(std::span(data)), 0);
      EXPECT_EQ(data, pattern(count, 0));
    }
  });
}

TEST(Messages, ThreadsSendAndReceiveAtOnce) {
  on_ranks({.size = 3}, [](const Group& world) {
    const auto work = [&](int tag) {
      const int before = (world.rank() + 2) % 3;
      for (int i = 0; i < 60; ++i) {
        const std::size_t count = i % 10 == 0 ? 50'000 : i;
        const auto sent = pattern(count, world.rank() + tag + i);
        std::vector<int> received(count);
        const Work send = world.send_async(sent, (world.rank() + 1) % 3, {.tag = tag});
        world.recv(received, before, {.tag = tag});
        send.wait();
        ASSERT_EQ(received, pattern(count, before + tag + i));
      }
    };
    const std::array threads{std::jthread(work, 100), std::jthread(work, 200), std::jthread(work, 300)};
  });
}

TEST(Messages, ShutdownDeliversSendsAndCancelsReceives) {
  on_ranks({.size = 2}, [](const Group& world) {
    auto data = pattern(long_count, world.rank());
    std::array<int, 1> small{world.rank() + 5};
    if (world.rank() == 0) {
      std::array<int, 1> never{};
      const Work recv = world.recv_async(never, 1);
      world.send(small, 1, {.tag = 1});
      const Work send = world.send_async(data, 1);
      world.shutdown();
      EXPECT_TRUE(send.test() && !send.error());
      EXPECT_TRUE(throws([&] { recv.wait(); }, "Aborted", {}, "shut down"));
      EXPECT_TRUE(throws([&] { world.send(small, 1); }, "Aborted", {}, "shut down"));
      line_up();
    } else {
      std::this_thread::sleep_for(50ms);
      world.recv(data, 0);
      line_up();
      std::this_thread::sleep_for(50ms);
      world.recv(small, 0, {.tag = 1});  // Its sender has left by now.
      EXPECT_EQ(small[0], 5);
      const auto keep_sending = [&] {  // The news may take a moment to cross hosts.
        for (int i = 0; i < 200; ++i, std::this_thread::sleep_for(50ms)) world.send(small, 0);
      };
      EXPECT_TRUE(throws(keep_sending, "PeerLost", {0}, "has left the group"));
    }
    EXPECT_EQ(data, pattern(long_count, 0));
  });
}

TEST(Messages, ThatNobodyReceivesDoNotHangAShutdown) {
  on_ranks({.size = 2}, [](const Group& world) {
    const auto data = pattern(long_count, world.rank());
    const Work send = world.send_async(data, 1 - world.rank());
    line_up();
    world.shutdown();
    EXPECT_EQ(caught([&] { send.wait(); }).type, "PeerLost");
  });
}

TEST(Messages, AnySourceFailsOnlyWhenEverySourceHasGone) {
  on_ranks({.size = 3}, [](const Group& world) {
    std::array<int, 1> value{world.rank()};
    if (world.rank() == 2) {
      std::this_thread::sleep_for(100ms);
      world.send(value, 0);
    } else if (world.rank() == 0) {
      EXPECT_EQ(world.recv(value).source, 2);
      EXPECT_TRUE(throws([&] { world.recv(value); }, "PeerLost", {1, 2}, "recv on 0 from any source with tag 0"));
    }
  });
}

TEST(Messages, ATimeoutNamesThePeerOnEveryRank) {
  on_ranks({.size = 3}, [](const Group& world) {
    std::array<int, 1> value{};
    // Rank 0 waits for rank 1, which is only waiting for rank 2.
    const auto recv = [&] {
      world.recv(value, world.rank() + 1, {.tag = 7, .timeout = world.rank() == 0 ? 60s : 100ms});
    };
    EXPECT_TRUE(world.rank() == 2 ||
                throws(recv, "Timeout", {2}, "with tag 7: timed out after 0.1 s waiting for rank 2"));
    line_up();
  });
}

}  // namespace
}  // namespace colligo::test
