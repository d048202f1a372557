// SIMULATED_RANKS=4096 runs the largest cases with more ranks.
#include "comm/simulation.hpp"

#include <gtest/gtest.h>

#include <bit>

#include "util/settings.hpp"

namespace colligo::test {
namespace {

using coll::Hierarchy;

const int many = std::stoi(settings::read("SIMULATED_RANKS").value_or("1024"));
constexpr std::size_t head_bytes = 32;  // Of each message that opens a call.

int log2_up(int count) { return static_cast<int>(std::bit_width(static_cast<unsigned>(count - 1))); }

/// The rounds of the opening exchange.
int opening_rounds(int ranks) { return log2_up(ranks) * (std::has_single_bit(static_cast<unsigned>(ranks)) ? 1 : 2); }

float value(int rank, std::size_t index) { return 1.0F / static_cast<float>(1 + (rank * 7919UL + index * 31) % 1009); }

std::vector<float> values(int rank, std::size_t count, std::size_t first = 0) {
  std::vector<float> all(count);
  for (std::size_t i = 0; i < count; ++i) all[i] = value(rank, first + i);
  return all;
}

std::vector<float> tree_sum(int first, int ranks, std::size_t count) {
  if (ranks == 1) return values(first, count);
  const int left = static_cast<int>(std::bit_floor(static_cast<unsigned>(ranks - 1)));
  std::vector<float> sum = tree_sum(first, left, count);
  std::ranges::transform(sum, tree_sum(first + left, ranks - left, count), sum.begin(), std::plus());
  return sum;
}

Cost all_reduce(int ranks, Schedule schedule, std::size_t count) {
  const std::vector<float> expected = tree_sum(0, ranks, count);
  return simulate(ranks, schedule, [&](Hierarchy& group, int rank) {
    std::vector<float> data = values(rank, count);
    group.run({Kind::all_reduce, data, data});
    EXPECT_TRUE(data == expected) << "rank " << rank;
  });
}

Cost reduce_scatter(int ranks, Schedule schedule, std::size_t each) {
  const std::vector<float> expected = tree_sum(0, ranks, each * ranks);
  return simulate(ranks, schedule, [&](Hierarchy& group, int rank) {
    const std::vector<float> data = values(rank, each * ranks);
    std::vector<float> own(each);
    group.run({Kind::reduce_scatter, own, data});
    EXPECT_TRUE(std::ranges::equal(own, std::span(expected).subspan(each * rank, each))) << "rank " << rank;
  });
}

Cost broadcast(int ranks, Schedule schedule, std::size_t count) {
  return simulate(ranks, schedule, [&](Hierarchy& group, int rank) {
    std::vector<float> data = values(rank, count);
    group.run({Kind::broadcast, data, {}, {}, ranks / 3});
    EXPECT_TRUE(data == values(ranks / 3, count)) << "rank " << rank;
  });
}

/// gather, all_gather, scatter or all_to_all, with `each` elements in a block.
Cost move_blocks(Kind kind, int ranks, Schedule schedule, std::size_t each) {
  const int root = ranks - 1;
  const bool per_peer = kind == Kind::scatter || kind == Kind::all_to_all;
  return simulate(ranks, schedule, [&](Hierarchy& group, int rank) {
    const std::vector<float> input = values(rank, per_peer ? each * ranks : each);
    std::vector<float> output(kind == Kind::scatter ? each : each * ranks);
    group.run({kind, output, input, {}, root});
    bool right = true;
    for (std::size_t i = 0; i < output.size() && (kind != Kind::gather || rank == root); ++i) {
      const int from = kind == Kind::scatter ? root : static_cast<int>(i / each);
      right = right && output[i] == value(from, (per_peer ? each * rank : 0) + i % each);
    }
    EXPECT_TRUE(right) << name(kind) << " on rank " << rank;
  });
}

TEST(Simulation, SmallCallsTakeLogarithmicRoundsAndLinks) {
  std::vector<int> counts{many, many + 1, many / 4 * 3 - 1};
  for (int ranks = 2; ranks <= 40; ++ranks) counts.push_back(ranks);
  for (const int ranks : counts) {
    SCOPED_TRACE(ranks);
    const auto links = static_cast<std::size_t>(log2_up(ranks));
    const Cost sum = all_reduce(ranks, ranks, 8);
    EXPECT_LE(sum.bytes_sent, opening_rounds(ranks) * links * (head_bytes + 32));
    if (std::has_single_bit(static_cast<unsigned>(ranks))) {
      EXPECT_EQ(sum.rounds, log2_up(ranks));
      EXPECT_EQ(sum.bytes_sent, links * (head_bytes + 32));
    }
    for (const Cost& cost :
         {sum, reduce_scatter(ranks, 1, 1), broadcast(ranks, 2, 8), move_blocks(Kind::all_gather, ranks, 3, 2)}) {
      EXPECT_LE(cost.rounds, opening_rounds(ranks));
      EXPECT_LE(cost.links, links);
    }
    for (const Kind kind : {Kind::gather, Kind::scatter, Kind::all_to_all}) {
      const Cost cost = move_blocks(kind, ranks, 4, 2);
      EXPECT_LE(cost.rounds, opening_rounds(ranks) + std::max(log2_up(ranks), 3));
      EXPECT_LE(cost.links, 3 * links);
    }
  }
}

/// Beyond the opening exchange and the rounding of parts, no rank sends more than `vectors` times `bytes`.
void expect_optimal(const Cost& cost, int ranks, double vectors, std::size_t bytes) {
  const double slack = 2.0 * head_bytes * log2_up(ranks) * log2_up(ranks) + 0.002 * static_cast<double>(bytes);
  EXPECT_NEAR(static_cast<double>(cost.bytes_sent), vectors * static_cast<double>(bytes), slack);
}

/// Runs each call whose traffic is spread evenly, with `each` elements for each rank.
void expect_even_calls_optimal(int ranks, const Schedule& schedule, std::size_t each) {
  const std::size_t bytes = each * ranks * sizeof(float);
  const double others = (ranks - 1.0) / ranks;
  expect_optimal(all_reduce(ranks, schedule, each * ranks), ranks, 2 * others, bytes);
  expect_optimal(reduce_scatter(ranks, schedule, each), ranks, others, bytes);
  expect_optimal(move_blocks(Kind::all_gather, ranks, schedule, each), ranks, others, bytes);
  expect_optimal(move_blocks(Kind::all_to_all, ranks, schedule, each), ranks, others, bytes);
}

TEST(Simulation, LargeCallsSendEachByteOnceInAnyOrderOfDelivery) {
  for (const int ranks : {2, 3, 7, 12}) {
    for (std::uint64_t seed = 0; seed < 3; ++seed) {
      SCOPED_TRACE(ranks);
      const std::size_t each = 500'000 / ranks;
      expect_even_calls_optimal(ranks, seed, each);
      EXPECT_LE(broadcast(ranks, seed, each * ranks).bytes_sent, each * ranks * sizeof(float) * 101 / 100);
    }
  }
}

TEST(Simulation, TwoHostsReduceAChunkInOneRoundBeyondTheOpening) { EXPECT_EQ(all_reduce(2, 1, 100'000).rounds, 2); }

TEST(Simulation, ALongAllGatherOrBroadcastUsesTwoLinksBeyondTheOpening) {
  for (const int ranks : {3, 5, 16}) {
    for (std::uint64_t seed = 0; seed < 2; ++seed) {
      SCOPED_TRACE(ranks);
      const std::size_t each = ranks == 3 ? 600'001 : 110'001;  // With 3 ranks, more pieces than are in flight at once.
      const std::size_t bytes = each * ranks * sizeof(float);
      const Cost gathered = move_blocks(Kind::all_gather, ranks, seed, each);
      const Cost sent = broadcast(ranks, seed, each * ranks);
      expect_optimal(gathered, ranks, (ranks - 1.0) / ranks, bytes);
      expect_optimal(sent, ranks, 1, bytes);
      EXPECT_LE(std::max(gathered.links, sent.links), log2_up(ranks) + 2);
    }
  }
}

TEST(Simulation, PacedCallsWaitBetweenRoundsAndNeverDeadlock) {
  for (const int ranks : {3, 4, 12}) {
    SCOPED_TRACE(ranks);
    const Schedule paced(ranks, true);
    const std::size_t each = 500'000 / ranks;
    expect_even_calls_optimal(ranks, paced, each);
    const Cost by_ring = move_blocks(Kind::all_gather, ranks, paced, 4 * each);
    expect_optimal(by_ring, ranks, (ranks - 1.0) / ranks, 4 * each * ranks * sizeof(float));
  }
  // Unpaced, a chunk's 11 rounds are posted at once.
  EXPECT_GE(reduce_scatter(12, {1, true}, 30'000).rounds, reduce_scatter(12, 1, 30'000).rounds + 4);
}

TEST(Pacer, TheWindowAndTheMessagesFollowTheRate) {
  using namespace std::chrono_literals;
  using coll::Pacer;
  const auto at_rate = [](std::size_t bytes_per_second, Duration round_trip = {}) {
    Pacer pacer;
    pacer.record(bytes_per_second, 1s, round_trip);
    return pacer;
  };
  const Pacer slow = at_rate(25'000'000);
  EXPECT_NEAR(slow.window(0, 0s, 0s), 200'000, 1);
  EXPECT_NEAR(slow.window(0, 0s, 92ms), 2'500'000, 1);
  EXPECT_NEAR(slow.window(1'000'000, 1ms, 0s), 1'000'000, 1);  // The link has become faster.
  EXPECT_EQ(Pacer::longest_message(slow.vote()), 44 << 10);
  EXPECT_EQ(Pacer::longest_message(slow.vote() | at_rate(250'000'000).vote()), 352 << 10);
  EXPECT_EQ(Pacer::longest_message(at_rate(25'000'000, 20ms).vote()), 176 << 10);
  EXPECT_TRUE(slow.is_slow());
  EXPECT_FALSE(Pacer().is_slow() || at_rate(1'250'000'000).is_slow());
  EXPECT_GE(Pacer::longest_message(slow.vote() | Pacer().vote()), 4 << 20);
  EXPECT_GE(Pacer::longest_message(at_rate(50'000'000'000).vote()), 4 << 20);
}

/// Completes a recv in its `progress` number `due`, after which nothing would end a sleep.
struct LateTransport final : transport::Transport {
  explicit LateTransport(int turn) : due(turn) {}

  std::string address() override { return {}; }
  void connect(const std::vector<std::string>&, int) override {}
  void send(int, ConstBytes, transport::Request&) override {}
  void recv(int, Bytes, transport::Request& request) override { posted = &request; }
  int probe() override { return -1; }
  bool progress() override {
    if (--due == 0) posted->state = transport::Request::State::done;
    return due == 0;
  }
  int arm() override { return several; }
  void sleep(Duration) override { EXPECT_GT(due, 0) << "it sleeps though its batch is done"; }

  int due;
  transport::Request* posted = nullptr;
};

TEST(NetPrimitives, AWaitNeverSleepsAfterItsBatchIsDoneWhoeverDroveTheTransport) {
  const auto time_left = [](transport::Transport& transport, auto&&...) {
    transport.progress();
    return tick;
  };
  for (int due = 1; due < 10; ++due) {
    coll::NetPrimitives net(std::make_unique<LateTransport>(due), {[] { return SpinPolicy(); }, time_left});
    net.recv_any(net.batch(), 0, {});
    net.wait(net.batch());
  }
}

TEST(Simulation, AnAllToAllInPlaceSendsEachBlockBeforeItIsOverwritten) {
  for (const int ranks : {2, 5, 40}) {
    const std::size_t each = 700'001 / ranks;
    simulate(ranks, ranks, [&](Hierarchy& group, int rank) {
      std::vector<float> data = values(rank, each * ranks);
      group.run({Kind::all_to_all, data, data});
      for (int from = 0; from < ranks; ++from)
        EXPECT_TRUE(std::ranges::equal(std::span(data).subspan(from * each, each), values(from, each, rank * each)));
    });
  }
}

TEST(Simulation, SixteenBitFloatsOfSingleRankHostsTravelUnwidened) {
  constexpr std::size_t count = 300'000;
  const auto cut = [](float number) { return static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(number) >> 16); };
  const auto widen = [](std::uint32_t bfloat16) { return std::bit_cast<float>(bfloat16 << 16); };
  std::vector<std::uint16_t> expected(count);
  for (std::size_t i = 0; i < count; ++i) {
    const auto term = [&](int rank) { return widen(cut(value(rank, i))); };
    const auto sum = std::bit_cast<std::uint32_t>(((term(0) + term(1)) + (term(2) + term(3))) + term(4));
    expected[i] = static_cast<std::uint16_t>((sum + 0x7fff + (sum >> 16 & 1)) >> 16);  // To nearest even.
  }
  const Cost cost = simulate(5, 1, [&](Hierarchy& group, int rank) {
    std::vector<std::uint16_t> data(count);
    std::ranges::transform(values(rank, count), data.begin(), cut);
    const Buffer buffer(data.data(), count, Dtype::bfloat16);
    group.run({Kind::all_reduce, buffer, buffer});
    EXPECT_TRUE(data == expected) << "rank " << rank;
  });
  expect_optimal(cost, 5, 2 * 4.0 / 5, 2 * count);
}

TEST(Simulation, ALargeSumOverMoreHostsThanOneKernelTakes) {
  const int ranks = many + 1;
  const std::size_t count = std::size_t{16} * ranks;
  const Cost cost = all_reduce(ranks, 5, count);
  expect_optimal(cost, ranks, 2 * (ranks - 1.0) / ranks, count * sizeof(float));
  EXPECT_LE(cost.rounds, opening_rounds(ranks) + 2);
}

TEST(Simulation, OneOddRankAmongManyIsSeenByAll) {
  int told = 0;
  simulate(many - 1, 6, [&](Hierarchy& group, int rank) {
    std::vector<float> data(rank == many / 2 ? 100'000 : 8);
    try {
      group.run({Kind::all_reduce, data, data});
    } catch (const coll::Disagreement&) {
      ++told;
    }
  });
  EXPECT_EQ(told, many - 1);
}

}  // namespace
}  // namespace colligo::test
