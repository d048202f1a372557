// Failures that need no process to end: ranks that disagree, come late, or give up.
#include <thread>

#include "support/ranks.hpp"

namespace colligo::test {
namespace {

struct Buffers {
  std::vector<float> storage = std::vector<float>(1 << 20);
  std::span<float> first(std::size_t count) { return std::span(storage).first(count); }
  std::span<float> last(std::size_t count) { return std::span(storage).last(count); }
};

using Step = std::function<void(const Group&, Buffers&, bool odd)>;

/// Rank 2 of 4 is the odd one. Everyone gets the same error, also from later calls, and other groups live on.
void expect_mismatch(const std::string& part, const Step& step, const std::vector<int>& culprits = {2}) {
  SCOPED_TRACE(part);
  on_ranks({.size = 4}, [&](const Group& world) {
    const Group other = world.subgroup({3, 2, 1, 0});
    Buffers buffers;
    EXPECT_TRUE(throws([&] { step(world, buffers, world.rank() == 2); }, "Mismatch", culprits, part));
    EXPECT_TRUE(throws([&] { world.barrier(); }, "Mismatch", culprits, part));
    EXPECT_TRUE(throws([&] { world.send(buffers.first(1), 0); }, "Mismatch", culprits, part));
    EXPECT_TRUE(throws([&] { world.subgroup({world.rank()}); }, "Mismatch", culprits, part));
    EXPECT_TRUE(world.error());
    other.barrier();
  });
}

TEST(Mismatch, OfAnyPartOfACallNamesTheOddRank) {
  expect_mismatch(
      "call 1: ranks disagree\n  ranks 0-1, 3  all_reduce float32[4096] sum\n"
      "  rank 2        all_reduce float32[4100] sum    (host ",
      [](auto& g, auto& b, bool odd) { g.all_reduce(b.first(odd ? 4100 : 4096)); });
  expect_mismatch("float32[1000000]", [](auto& g, auto& b, bool odd) { g.all_reduce(b.first(odd ? 1'000'000 : 1)); });
  expect_mismatch("float32[0]", [](auto& g, auto& b, bool odd) { g.broadcast(b.first(odd ? 0 : 500'000), 0); });
  expect_mismatch("barrier", [](auto& g, auto& b, bool odd) { odd ? g.barrier() : g.all_reduce(b.first(0)); });
  expect_mismatch("root 2", [](auto& g, auto& b, bool odd) { g.broadcast(b.first(6), odd ? 2 : 0); });
  expect_mismatch("max", [](auto& g, auto& b, bool odd) { g.reduce(b.first(6), 1, odd ? Op::max : Op::sum); });
  expect_mismatch("int32[6]", [](auto& g, auto& b, bool odd) {
    g.all_reduce_async(Buffer(b.storage.data(), 6, odd ? Dtype::int32 : Dtype::float32)).wait();
  });
  expect_mismatch("custom \"other\"", [](auto& g, auto& b, bool odd) {
    g.all_reduce(b.first(6), Reduction::custom<float>(std::plus(), odd ? "other" : "plus"));
  });
  expect_mismatch("float32[2, 1, 3, 4] per rank", [](auto& g, auto& b, bool odd) {
    const std::vector<std::size_t> counts{odd ? 2U : 1U, odd ? 1U : 2U, 3, 4};
    g.all_gather({b.first(10), counts}, b.last(counts[g.rank()]));
  });
  expect_mismatch("Group::split",
                  [](auto& g, auto& b, bool odd) { odd ? static_cast<void>(g.split(0)) : g.all_reduce(b.first(8)); });
}

TEST(Mismatch, OfCountsThatOnlyTwoRanksKnowNamesThem) {
  expect_mismatch("rank 2 sends 3 elements to rank 0, which expects 2",
                  [](auto& g, auto& b, bool odd) { g.gather(b.first(8), b.last(odd ? 3 : 2), 0); });
  expect_mismatch("rank 1 sends 2 elements to rank 2, which expects 1",
                  [](auto& g, auto& b, bool odd) { g.scatter(b.last(odd ? 1 : 2), b.first(8), 1); });
  expect_mismatch("rank 0 sends 2 elements to rank 2, which expects 3",
                  [](auto& g, auto& b, bool odd) { g.gather(b.first(12), b.last(odd ? 3 : 2), 2); });
  expect_mismatch("all_to_all float32: rank 0 sends 2 elements to rank 2", [](auto& g, auto& b, bool odd) {
    g.all_to_all(b.first(odd ? 400'000 : 8), b.last(odd ? 400'000 : 8));
  });
  expect_mismatch("rank 2 sends 5 elements to rank 3, which expects 2",
                  [](auto& g, auto& b, bool odd) {
                    g.all_to_all(b.first(8), {b.last(odd ? 11 : 8), {2, 2, 2, odd ? 5U : 2U}});
                  },
                  {2, 3});
}

TEST(Mismatch, ACallRefusedOnSomeRanksStillTakesItsTurn) {
  expect_mismatch("broadcast refused: root 7 is out of range",
                  [](auto& g, auto& b, bool odd) { g.broadcast(b.first(6), odd ? 7 : 0); });
  expect_mismatch("refused", [](auto& g, auto& b, bool odd) { g.broadcast(b.first(6), odd ? 0 : 7); }, {0, 1, 3});
}

TEST(Mismatch, WithoutAMajorityNobodyIsRight) {
  expect_mismatch("ranks 2-3", [](auto& g, auto& b, bool) { g.all_reduce(b.first(1 + g.rank() / 2)); }, {0, 1, 2, 3});
}

TEST(Timeout, NamesExactlyTheRanksThatDidNotArrive) {
  on_ranks({.size = 5}, [](const Group& world) {
    const bool late = world.rank() == 1 || world.rank() == 4;
    // Only rank 0 is impatient, and it starts last; the others learn from it.
    const Call call{.timeout = world.rank() == 0 ? 1s : 60s};
    line_up();
    if (late) line_up();
    EXPECT_TRUE(throws([&] { world.run(call); }, "Timeout", {1, 4},
                       "call 1 (barrier): timed out after 1 s waiting for ranks 1, 4"));
    if (!late) line_up();
  });
}

TEST(Timeout, StartsWhenTheCallDoesAndNotWhenItIsQueued) {
  on_ranks({.size = 2}, [](const Group& world) {
    if (world.rank() == 1) std::this_thread::sleep_for(1200ms);
    world.barrier_async();
    EXPECT_NO_THROW(world.start({.timeout = 1s}).wait());
  });
}

TEST(Abort, WakesEveryWaiterOnEveryRank) {
  on_ranks({.size = 3}, [](const Group& world) {
    std::array<int, 1> value{};
    const auto aborted = [](const std::function<void()>& wait) {
      return throws(wait, "Aborted", {2}, "aborted: {why}");
    };
    const Work recv = world.recv_async(value);
    line_up();
    if (world.rank() == 2) {
      const std::jthread other([&] {
        std::this_thread::sleep_for(50ms);
        world.abort("{why}");
      });
      EXPECT_TRUE(aborted([&] { recv.wait(); }));
    } else {
      const Work queued = world.barrier_async();
      EXPECT_TRUE(aborted([&] { world.barrier(); }));
      EXPECT_TRUE(aborted([&] { queued.wait(); }));
      EXPECT_TRUE(aborted([&] { recv.wait(); }));
    }
  });
}

TEST(Abort, FollowsAnExceptionInACallersFunction) {
  on_ranks({.size = 3, .hosts = {0, 0, 0}}, [](const Group& world) {
    auto values = pattern(500'000, world.rank());
    const Reduction op = Reduction::custom<int>(
        [&](int left, int right) {
          if (world.rank() == 1) world.barrier();
          return left + right;
        },
        "plus");
    const auto call = [&] { world.all_reduce(values, op); };
    EXPECT_TRUE(world.rank() == 1 ? throws(call, "InvalidArgument", {}, "inside another")
                                  : throws(call, "Aborted", {1}, "inside another"));
  });
}

TEST(Abort, ACallOnAFailedGroupNeverSpoilsOneThatASlowRankIsFinishing) {
  on_ranks({.size = 2, .hosts = {0, 0}}, [](const Group& world) {
    std::array<int, 1> value{1};
    // Rank 1 stops with rank 0's value still to be read, while rank 0 fails a call and then tries another.
    const auto slow = [&](const void* left, const void* right, void* out, std::size_t) {
      for (int i = 0; world.rank() == 1 && i < 2; ++i) line_up();
      *static_cast<int*>(out) = *static_cast<const int*>(left) + *static_cast<const int*>(right);
    };
    world.all_reduce(value, Reduction::custom({slow, sizeof(int), "slow"}));
    EXPECT_EQ(value[0], 2);
    if (world.rank() == 1) return;
    line_up();
    for (int i = 0; i < 3; ++i) {
      value[0] = 1000;
      EXPECT_EQ(caught([&] { world.run({Kind::all_reduce, value, value, {}, 0, 10ms}); }).type, "Timeout");
    }
    line_up();
  });
}

TEST(Mismatch, OfTransportsIsNamedOnTheUsualOne) {
  on_ranks({.size = 3, .hosts = {0, 1, 2}}, [](const Group& world) {
    const Call call{.backend = world.rank() == 1 ? Backend::ucx : Backend::tcp};
    EXPECT_TRUE(throws([&] { world.run(call); }, "Mismatch", {1}, "barrier by ucx"));
  });
}

TEST(Mismatch, ATransportThatCannotOpenIsRefusedAndTheGroupLivesOn) {
  on_ranks({.size = 2, .hosts = {0, 1}}, [](const Group& world) {
    // No MPI launcher started these ranks.
    EXPECT_TRUE(throws([&] { world.run({.backend = Backend::mpi}); }, "InvalidArgument", {}, "rank 0 (host "));
    world.barrier();
  });
}

TEST(Interrupt, FailsOnlyACallThatTheThreadWasCarryingOut) {
  static thread_local bool pressed = false;
  const Job job{.size = 2, .adjust = [](Options& options) { options.interrupted = [] { return pressed; }; }};
  for (const int blocking : {0, 1, 2}) {
    on_ranks(job, [&](const Group& world) {
      std::array<int, 1> value{};
      if (world.rank() == 0) {
        pressed = true;
        const Work barrier = world.barrier_async();
        EXPECT_TRUE(throws([&] { barrier.wait(60s); }, "Aborted", {0}, "interrupted"));
        EXPECT_FALSE(world.error());
        pressed = false;
        line_up();
        barrier.wait();

        pressed = true;
        if (blocking == 1) world.barrier_async();
        EXPECT_TRUE(throws([&] { blocking == 2 ? static_cast<void>(world.recv(value, 1)) : world.barrier(); },
                           "Aborted", {0}, "interrupted"));
      } else {
        line_up();
        world.barrier();
        EXPECT_TRUE(throws([&] { world.recv(value, 0); }, "Aborted", {0}, "interrupted"));
      }
    });
  }
}

}  // namespace
}  // namespace colligo::test
