#include <deque>
#include <thread>

#include "support/ranks.hpp"
#include "support/scenario.hpp"

namespace colligo::test {
namespace {

void run_scenarios(const Group& world, std::uint64_t first, int count, const std::vector<std::size_t>& sizes) {
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    const Scenario scenario(seed, world.rank(), world.size(), sizes, Values::any, hosts_of(world));
    seed % 4 == 0 ? world.start(scenario.call()).wait() : world.run(scenario.call());
    ASSERT_TRUE(scenario.verify());
  }
}

class Ranks : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, Ranks, testing::Range(1, 10), testing::PrintToStringParamName());

// Tiny pieces give short vectors many steps. The sizes straddle the post's own cache line, and one and two pieces.
const std::vector<std::size_t> short_sizes{0, 0, 4, 8, 16, 32, 64, 128, 192, 256, 512, 1000, 3000};

/// Tiny pieces, all claimed, and the given lengths for the opening exchange between hosts.
shm::Tuning tiny(std::size_t whole, std::size_t carried, std::size_t joined, std::size_t hopping) {
  return {.chunk = 256,
          .least_piece = 64,
          .longest_whole = whole,
          .least_owned = 1,
          .longest_carried = carried,
          .longest_joined = joined,
          .longest_hopping = hopping,
          .rail_chunk = 300};
}

const shm::Tuning in_pieces = tiny(0, 0, 0, 0);

TEST_P(Ranks, MatchTheReferenceWhenEveryVectorIsReducedWhole) {
  const shm::Tuning tuning{
      .chunk = 256, .least_piece = 64, .longest_whole = SIZE_MAX, .least_owned = 1, .longest_carried = 200'000};
  on_ranks({.size = GetParam(), .tuning = tuning},
           [](const Group& world) { run_scenarios(world, 10'000ULL * world.size(), 300, short_sizes); });
}

TEST_P(Ranks, MatchTheReferenceWhenEveryVectorIsReducedInSlices) {
  on_ranks({.size = GetParam(), .tuning = in_pieces},
           [](const Group& world) { run_scenarios(world, 10'000ULL * world.size() + 1000, 300, short_sizes); });
}

TEST_P(Ranks, MatchTheReferenceWithTheTuningOfALargeHost) {
  shm::Tuning tuning = tiny(100, 200, 1500, 100);
  tuning.chunk = 1024;
  tuning.least_streamed = 200;
  tuning.copy_threads = 3;
  tuning.least_for_threads = 500;
  tuning.least_share = 40;
  tuning.fan_in = 2 + GetParam() / 8;
  on_ranks({.size = GetParam(), .tuning = tuning},
           [](const Group& world) { run_scenarios(world, 10'000ULL * world.size() + 3000, 100, short_sizes); });
}

TEST_P(Ranks, MatchTheReferenceOnAllocatedBuffers) {
  shm::Tuning tuning = shm::Tuning::choose(GetParam(), {.own_cores = 2 + GetParam() % 3 * 2, .core_cache = 0});
  tuning.chunk = tuning.least_piece = 5000;
  tuning.least_zero_copy = 16;
  tuning.least_owned = 1;
  tuning.least_for_threads = tuning.least_streamed = 20'000;
  tuning.least_share = 1000;
  on_ranks({.size = GetParam(), .tuning = tuning}, [](const Group& world) {
    for (std::uint64_t op_monitor = 0; op_monitor < 80; ++op_monitor) {
      const std::uint64_t seed = 10'000ULL * world.size() + 4000 + op_monitor;
      Scenario scenario(seed, world.rank(), world.size(), {0, 8, 64, 3000, 13'000, 13'000}, Values::any,
                        hosts_of(world));
      // At a different place in its page on each rank; and at times, one rank's buffers stay ordinary.
      const std::size_t offset = (op_monitor * (world.rank() + 1) * 208) % 4096;
      const Array<std::byte> memory = world.allocate<std::byte>(offset + scenario.memory().size());
      const bool ordinary = op_monitor % 4 == 3 && static_cast<int>(op_monitor / 4) % world.size() == world.rank();
      if (!ordinary) scenario.move_to(std::span(memory).subspan(offset));
      world.run(scenario.call());
      ASSERT_TRUE(scenario.verify());
    }
  });
}

TEST_P(Ranks, MatchTheReferenceOnBothSidesOfEachRealThreshold) {
  for (const bool oversubscribed : {false, true}) {
    const shm::Tuning tuning = shm::Tuning::choose(GetParam(), {.oversubscribed = oversubscribed});
    const std::size_t piece = std::max(tuning.chunk / GetParam(), tuning.least_piece);
    const std::vector here{tuning.longest_whole, tuning.longest_whole, piece, tuning.chunk};
    const std::vector afar{tuning.longest_carried, tuning.longest_joined / GetParam(), tuning.longest_hopping,
                           tuning.rail_chunk / (oversubscribed ? GetParam() : 1)};
    on_ranks({.size = GetParam(), .tuning = tuning}, [&](const Group& world) {
      run_scenarios(world, 10'000ULL * world.size() + 2000 + (oversubscribed ? 100 : 0), 48 / world.size(),
                    world.on_one_host() ? here : afar);
    });
  }
}

TEST(Collectives, MatchTheReferenceOnHostsOfAnyShape) {
  const std::vector<std::vector<int>> layouts{{0, 1},
                                              {0, 0, 1, 1},
                                              {0, 0, 0, 1},
                                              {0, 1, 0, 1},
                                              {4, 2, 0, 1, 3},
                                              {0, 1, 1, 2, 0, 2, 1},
                                              {2, 2, 2, 0, 0, 0, 1, 1, 1}};
  for (const std::vector<int>& hosts : layouts) {
    for (const bool invariant : {false, true}) {
      const auto adjust = [=](Options& options) { options.placement_invariant = invariant; };
      const shm::Tuning mixed = tiny(100, 200, 1500, 100);
      on_ranks({.size = static_cast<int>(hosts.size()), .tuning = mixed, .adjust = adjust, .hosts = hosts},
               [&](const Group& world) {
                 EXPECT_FALSE(world.on_one_host());
                 EXPECT_EQ(world.local_rank(),
                           std::count(hosts.begin(), hosts.begin() + world.rank(), hosts[world.rank()]));
                 run_scenarios(world, 777ULL * hosts.size(), invariant ? 40 : 200, short_sizes);
               });
    }
  }
}

/// x -> a x + b. Composing these does not commute, and they fill no power of two.
struct Affine {
  std::uint32_t a, b, depth;
  bool operator==(const Affine&) const = default;
};

Affine compose(Affine left, Affine right) {
  return {left.a * right.a, left.b * right.a + right.b, std::max(left.depth, right.depth) * 3 + left.depth + 1};
}

Affine affine(int rank, std::size_t index) { return {2U * rank + 3, static_cast<std::uint32_t>(index) + rank, 0}; }

Affine tree(int first, int count, std::size_t index) {
  if (count == 1) return affine(first, index);
  int left = 1;
  while (2 * left < count) left *= 2;
  return compose(tree(first, left, index), tree(first + left, count - left, index));
}

TEST_P(Ranks, ApplyACallersFunctionAlongTheTree) {
  const auto one_tree = [](Options& options) { options.placement_invariant = true; };
  on_ranks({.size = GetParam(), .tuning = tiny(600, 600, 0, 0), .adjust = one_tree}, [](const Group& world) {
    const Reduction op = Reduction::custom<Affine>(compose, "compose");
    for (const std::size_t each : {0, 1, 2, 333}) {
      std::vector<Affine> all(each * world.size());
      std::vector<Affine> expected(all.size());
      for (std::size_t i = 0; i < all.size(); ++i) {
        all[i] = affine(world.rank(), i);
        expected[i] = tree(0, world.size(), i);
      }
      std::vector<Affine> mine(each);
      world.reduce_scatter(mine, all, op);
      EXPECT_TRUE(std::ranges::equal(mine, std::span(expected).subspan(each * world.rank(), each)));
      world.all_reduce(all, op);
      EXPECT_TRUE(all == expected);
    }
  });
}

TEST(Collectives, NamedMethodsTakeContainers) {
  on_ranks({.size = 3}, [](const Group& world) {
    const int rank = world.rank();
    const std::vector<int> mine{rank + 1, 10 * rank};
    using Row = std::vector<int>;

    Row pair = mine;
    world.broadcast_async(pair, 2).wait();
    EXPECT_EQ(pair, (Row{3, 20}));
    pair = mine;
    world.reduce(pair, 1, Op::max);
    EXPECT_EQ(pair, rank == 1 ? (Row{3, 20}) : mine);
    world.all_reduce(pair, mine);
    EXPECT_EQ(pair, (Row{6, 30}));

    std::vector<Row> lists(3, Row(2));
    world.gather(lists, mine, 0);
    EXPECT_EQ(lists[2], rank == 0 ? (Row{3, 20}) : Row(2));
    world.scatter(pair, lists, 0);
    EXPECT_EQ(pair, mine);

    Row flat(3);
    world.all_gather({flat, {0, 1, 2}}, std::span(mine).first(rank));
    EXPECT_EQ(flat, (Row{2, 3, 20}));
    flat = {rank, rank + 10, rank + 20};
    world.all_to_all(flat, flat);
    EXPECT_EQ(flat, (Row{10 * rank, 10 * rank + 1, 10 * rank + 2}));
    world.reduce_scatter(std::span(pair).first(1), flat);
    EXPECT_EQ(pair[0], 30 + 3 * rank);
  });
}

TEST(Collectives, NobodyLeavesABarrierBeforeAllHaveCome) {
  on_ranks({.size = 3}, [](const Group& world) {
    if (world.rank() == 1) line_up();
    const Work barrier = world.barrier_async();
    if (world.rank() != 1) {
      EXPECT_FALSE(barrier.wait(50ms));
      line_up();
    }
    barrier.wait();
  });
}

TEST(Collectives, TenThousandQueueBeforeTheFirstWait) {
  on_ranks({.size = 3}, [](const Group& world) {
    std::deque<Scenario> scenarios;
    std::vector<Work> works;
    works.reserve(10'000);
    if (world.rank() == 0) line_up();  // So the others' calls really do pile up.
    for (int seed = 0; seed < 10'000; ++seed) {
      works.push_back(world.start(
          scenarios.emplace_back(seed, world.rank(), 3, std::vector<std::size_t>{40}, Values::any, hosts_of(world))
              .call()));
    }
    if (world.rank() != 0) line_up();
    works.back().wait();
    for (std::size_t i = 0; i < works.size(); ++i) {
      ASSERT_TRUE(works[i].test() && !works[i].error());
      ASSERT_TRUE(scenarios[i].verify());
    }
  });
}

TEST(Collectives, GroupsServeDifferentThreadsAtOnce) {
  on_ranks({.size = 3}, [](const Group& world) {
    std::vector<std::jthread> threads;
    for (const std::vector<int>& order : {std::vector{0, 1, 2}, {2, 0, 1}, {1, 2, 0}}) {
      threads.emplace_back(run_scenarios, world.subgroup(order), 1000 * order[0], 200, short_sizes);
    }
    run_scenarios(world, 5000, 200, short_sizes);
  });
}

TEST(Collectives, ThreadsShareOneGroup) {
  on_ranks({.size = 2}, [](const Group& world) {
    // Whichever calls pair up, every value is summed exactly once.
    std::atomic<long> total = 0;
    const auto work = [&](int thread) {
      for (int i = 0; i < 300; ++i) {
        std::array<long, 1> value{1000L * world.rank() + 10L * thread + i};
        i % 3 == 0 ? world.all_reduce_async(value).wait() : world.all_reduce(value);
        total += value[0];
      }
    };
    { const std::array threads{std::jthread(work, 0), std::jthread(work, 1), std::jthread(work, 2)}; }
    EXPECT_EQ(total, 900 * 1000 + 2 * 300 * 30 + 6 * (299 * 300 / 2));
  });
}

}  // namespace
}  // namespace colligo::test
