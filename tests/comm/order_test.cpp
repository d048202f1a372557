// The order of a group's collectives, and their results, never depend on timing.
#include <future>
#include <random>
#include <thread>

#include "support/ranks.hpp"

namespace colligo::test {
namespace {

/// Sleeps for a time that differs between the ranks.
class Jitter {
 public:
  explicit Jitter(int rank) : random_(rank) {}
  void operator()() { std::this_thread::sleep_for(std::array{0us, 0us, 100us, 1500us}[random_() % 4]); }

 private:
  std::mt19937 random_;
};

/// Sums that look alike, so that a wrong pairing would give wrong values and no error.
class Sums {
 public:
  Sums(const Group& group, int count) : group_(group), values_(count) {
    for (int i = 0; i < count; ++i) values_[i] = 1000 * i + group.rank();
  }
  void run(int i) { group_.all_reduce(std::span(&values_[i], 1)); }
  Work start(int i) { return group_.all_reduce_async(std::span(&values_[i], 1)); }
  void expect_right() const {
    const int ranks = group_.size();
    for (int i = 0; i < std::ssize(values_); ++i) EXPECT_EQ(values_[i], 1000 * i * ranks + ranks * (ranks - 1) / 2);
  }

 private:
  Group group_;
  std::vector<int> values_;
};

TEST(Order, ACallbacksCollectivesCountAsMadeWhenItWasAttached) {
  on_ranks({.size = 3}, [](const Group& world) {
    Jitter jitter(world.rank());
    for (int round = 0; round < 60; ++round) {
      Sums sums(world, 9);
      const Work first = sums.start(0);
      jitter();
      const Work second = sums.start(1);
      const Work on_second = second.then([&] { sums.run(2); }).then([&] { sums.start(3); });
      jitter();
      // Attached after a later call's callback, though it can run before that one.
      const Work on_first = first.then([&] { sums.start(4).then([&] { sums.run(5); }).wait(); });
      jitter();
      const Work dropped_inner = sums.start(6).then([&] { sums.start(7); });
      sums.run(8);
      wait_all(std::array{on_second, on_first, dropped_inner});
      sums.expect_right();
    }
  });
}

TEST(Order, ShutdownKeepsTheOrder) {
  on_ranks({.size = 2}, [](const Group& world) {
    Sums sums(world, 3);
    if (world.rank() == 1) line_up();
    const Work first = sums.start(0);
    if (world.rank() == 1) first.wait();
    first.then([&] { sums.run(1); });
    sums.start(2);
    if (world.rank() == 0) line_up();
    world.shutdown();
    sums.expect_right();
  });
}

TEST(Order, ACallbackWithoutAPlacePairsOnlyWithItsLike) {
  on_ranks({.size = 2}, [](const Group& world) {
    for (const bool on_message : {false, true}) {
      const Group group = world.subgroup({0, 1});
      Sums sums(group, 3);
      std::array<int, 1> token{};
      const auto cause = [&] {
        if (!on_message) return world.barrier_async();
        return world.rank() == 0 ? world.recv_async(token) : world.send_async(token, 0);
      };
      cause().then([&] { sums.run(0); }).wait();

      // The same code on both, but the callback runs after the next call on rank 0, and before it on rank 1.
      if (world.rank() == 1) line_up();
      const Work caused = cause();
      if (world.rank() == 1) caused.wait();
      const Work chained = caused.then([&] { sums.run(1); });
      const Work next = sums.start(2);
      if (world.rank() == 0) line_up();
      EXPECT_TRUE(throws([&] { next.wait(); }, "Mismatch", {1}, "comes from a callback"));
      EXPECT_EQ(caught([&] { chained.wait(); }).type, "Mismatch");
    }
  });
}

TEST(Order, ACallbackMayWaitForALaterCall) {
  on_ranks({.size = 2}, [](const Group& world) {
    Sums sums(world, 2);
    std::promise<Work> later;
    if (world.rank() == 1) line_up();
    Work first = sums.start(0);
    if (world.rank() == 0) first = first.then([&] { later.get_future().get().wait(); });
    later.set_value(sums.start(1));
    if (world.rank() == 0) line_up();
    first.wait();
    world.barrier();
    sums.expect_right();
  });
}

TEST(Order, ACallbackThatHoldsUpItsGroupForGoodIsNamed) {
  on_ranks({.size = 2}, [](const Group& world) {
    const Group group = world.new_group({0, 1}, {.timeout = world.rank() == 0 ? 1s : 60s});
    std::promise<void> barrier_has_ended;
    if (world.rank() == 1) line_up();
    Work first = group.barrier_async();
    if (world.rank() == 0) first = first.then([&] { barrier_has_ended.get_future().wait(); });
    if (world.rank() == 0) line_up();
    EXPECT_TRUE(throws([&] { group.barrier(); }, "Timeout", {0}, "waiting for a callback on rank 0"));
    barrier_has_ended.set_value();
    first.wait();
  });
}

TEST(Order, CallbacksOfTwoGroupsMayCallEachOthersGroup) {
  on_ranks({.size = 2}, [](const Group& world) {
    const Group other = world.subgroup({0, 1});
    Sums in_world(world, 2);
    Sums in_other(other, 2);
    if (world.rank() == 1) line_up();
    const Work first = in_world.start(0);
    const Work second = in_other.start(0);
    const std::array works{first.then([&] { in_other.run(1); }), second.then([&] { in_world.run(1); })};
    if (world.rank() == 0) line_up();
    wait_all(works);
    in_world.expect_right();
    in_other.expect_right();
  });
}

TEST(Order, ABlockedCallbackDoesNotKeepThePlaceOfAnotherFromEnding) {
  on_ranks({.size = 2}, [](const Group& world) {
    for (const bool by_wait_any : {false, true}) {
      std::array header{world.rank()};
      std::array body{10 * world.rank()};
      Work received;
      if (world.rank() == 0) received = world.recv_async(header, 1).then([&] { world.recv(body, 1); });
      line_up();
      if (world.rank() == 1) world.send(header, 0);
      if (world.rank() == 1) std::this_thread::sleep_for(50ms);
      world.barrier_async().then([] {});
      by_wait_any ? void(wait_any(std::array{world.barrier_async()})) : world.barrier();
      if (world.rank() == 1) world.send(body, 0);
      received.wait();
      EXPECT_EQ(body[0], 10);
    }
  });
}

TEST(Order, ACallbackMayUseTheBufferOfACallThatWaitsBehindIt) {
  on_ranks({.size = 2}, [](const Group& world) {
    std::array value{world.rank() + 1};
    std::array copy{0};
    if (world.rank() == 1) line_up();
    world.all_reduce_async(value).then([&] { world.sendrecv(value, 1 - world.rank(), copy, 1 - world.rank()); });
    const Work again = world.all_reduce_async(value);
    if (world.rank() == 0) line_up();
    again.wait();
    EXPECT_EQ(std::pair(copy[0], value[0]), std::pair(3, 6));
  });
}

TEST(Order, ATaskIsOneEntryUntilItLeavesItsPlace) {
  on_ranks({.size = 2}, [](const Group& world) {
    Jitter jitter(world.rank());
    for (int round = 0; round < 40; ++round) {
      Sums sums(world, 4);
      std::promise<void> later_call_has_ended;
      std::promise<void> task_has_ended;
      sums.start(0);
      const auto task = [&, pause = 500us * ((round + world.rank()) % 2)] {
        sums.run(1);
        std::this_thread::sleep_for(pause);
        sums.run(2);
        world.leave_place();
        later_call_has_ended.get_future().wait();
        task_has_ended.set_value();
      };
      world.enqueue(task, false);
      jitter();
      sums.run(3);
      later_call_has_ended.set_value();
      task_has_ended.get_future().wait();
      sums.expect_right();
    }
  });
}

TEST(Order, ANewGroupNeedsOnlyItsMembers) {
  on_ranks({.size = 3}, [](const Group& world) {
    if (world.rank() == 0) return world.abort("it has gone");
    EXPECT_EQ(caught([&] { world.barrier(); }).type, "Aborted");
    const Group pair = world.new_group({2, 1}, {.name = "pair", .others_are_lost = true});
    EXPECT_EQ(std::pair(pair.name(), pair.rank()), std::pair(std::string("pair"), 2 - world.rank()));
    Sums sums(pair, 1);
    sums.run(0);
    sums.expect_right();
  });
}

constexpr const char* in_flight = "overlaps that of another call in flight";

TEST(Overlap, ACallThatWouldRaceWithOneInFlightIsRefused) {
  on_ranks({.size = 1}, [](const Group& world) {
    const Group other = world.subgroup({0});
    std::vector<std::int32_t> data = pattern(400'000, 1);
    const std::span whole(data);
    const auto part = whole.subspan(1000, 4);
    std::vector<std::int32_t> copy(data.size());

    const Work send = world.send_async(data, 0);  // Too long to go eagerly.
    EXPECT_TRUE(throws([&] { world.recv(data, 0); }, "InvalidArgument", {}, in_flight));
    EXPECT_TRUE(throws([&] { other.recv_async(part, 0).wait(); }, "InvalidArgument", {}, in_flight));
    EXPECT_TRUE(throws([&] { world.all_reduce(part); }, "InvalidArgument", {}, in_flight));
    EXPECT_TRUE(throws([&] { other.all_reduce_async(part).wait(); }, "InvalidArgument", {}, in_flight));
    const Call call{Kind::all_reduce, part, part};
    EXPECT_TRUE(throws([&] { world.run_coalesced(std::array{call}); }, "InvalidArgument", {}, in_flight));
    EXPECT_TRUE(throws([&] { world.start_coalesced({call}).wait(); }, "InvalidArgument", {}, in_flight));
    world.broadcast(part, 0);  // These only read it.
    world.all_reduce(copy, data);
    world.recv(copy, 0);
    send.wait();
    EXPECT_EQ(copy, pattern(data.size(), 1));

    const Work recv = world.recv_async(part, 0);
    EXPECT_TRUE(throws([&] { world.send(whole.first(1001), 0); }, "InvalidArgument", {}, in_flight));
    world.send(whole.subspan(996, 4), 0);
    recv.wait();
    world.all_reduce(data);
    EXPECT_TRUE(std::ranges::equal(part, whole.subspan(996, 4)));
  });
}

TEST(Overlap, OnlyCallsOfOneGroupMayQueueOnOneBuffer) {
  on_ranks({.size = 2}, [](const Group& world) {
    const Group other = world.subgroup({0, 1});
    std::array value{world.rank() + 1};
    if (world.rank() == 1) line_up();
    const std::array works{world.all_reduce_async(value), world.all_reduce_async(value)};
    std::array spare{0};
    const Work racing = other.all_reduce_async(world.rank() == 0 ? value : spare);
    if (world.rank() == 0) line_up();
    EXPECT_TRUE(throws([&] { racing.wait(); }, "Mismatch", {0}, in_flight));
    wait_all(works);
    EXPECT_EQ(value[0], 6);
  });
}

TEST(Overlap, AgreesWithASearchOfAllCallsInFlight) {
  on_ranks({.size = 1}, [](const Group& world) {
    std::mt19937 random(5);
    std::vector<std::int32_t> memory(20'000);
    std::map<int, std::pair<std::span<std::int32_t>, Work>> pending;  // By tag.
    int refused = 0;
    for (int tag = 0; tag < 3000; ++tag) {
      const std::size_t length = 1 + random() % (std::size_t{2} << random() % 8);
      const auto part = std::span(memory).subspan(random() % (memory.size() - length), length);
      const bool overlaps = std::ranges::any_of(pending, [&](const auto& entry) {
        return entry.second.first.data() < part.data() + length &&
               part.data() < std::to_address(entry.second.first.end());
      });
      const Work recv = world.recv_async(part, 0, {.tag = tag});
      ASSERT_EQ(recv.error() != nullptr, overlaps);
      overlaps ? void(++refused) : void(pending.try_emplace(tag, part, recv));
      if (random() % 3 != 0) continue;
      const auto ended = pending.extract(std::next(pending.begin(), static_cast<int>(random() % pending.size())));
      world.send(std::span(&tag, 1), 0, {.tag = ended.key()});
      ended.mapped().second.wait();
    }
    EXPECT_GT(refused, 100);
    world.shutdown();
  });
}

}  // namespace
}  // namespace colligo::test
