#include <deque>

#include "comm/coalesced.hpp"
#include "support/ranks.hpp"
#include "support/scenario.hpp"

namespace colligo::test {
namespace {

using Ints = std::vector<std::int32_t>;
using Calls = std::vector<Call>;

Call summing(Buffer data) { return {Kind::all_reduce, data, data}; }

/// Random lists, in which each seed comes up to three times running: those calls are alike, but not equally long.
void run_lists(const Group& world, std::uint64_t seed, int lists, const std::vector<std::size_t>& sizes) {
  for (int list = 0; list < lists; ++list) {
    std::deque<Scenario> scenarios;
    Calls calls;
    for (int kinds = 0; kinds < list % 5; ++kinds, ++seed) {
      for (std::size_t i = 0; i <= seed % 3; ++i) {
        const std::vector own{sizes[(seed + i) % sizes.size()], sizes[(seed / 7 + 2 * i) % sizes.size()]};
        calls.push_back(
            scenarios.emplace_back(seed, world.rank(), world.size(), own, Values::any, hosts_of(world)).call());
      }
    }
    list % 3 == 0 ? world.start_coalesced(calls).wait() : world.run_coalesced(calls);
    for (const Scenario& scenario : scenarios) ASSERT_TRUE(scenario.verify());
  }
}

TEST(Coalesced, RandomListsMatchTheReference) {
  for (const int size : {1, 2, 3, 5}) {
    on_ranks({.size = size}, [](const Group& world) {
      run_lists(world, 1000ULL * world.size(), 100, {0, 4, 32, 64, 200, 1000, 4096 / 3, 4096});
      run_lists(world, 1000ULL * world.size() + 500, 5, {16, 20'000, 64 << 10, 100'000});
    });
  }
}

TEST(Coalesced, ListsLongerThanAPackKeepEachCallsOwnValues) {
  on_ranks({.size = 3}, [](const Group& world) {
    const auto value = [](int rank, std::size_t member, std::size_t i) {
      return static_cast<std::int32_t>((rank + 1) * (1000 * member + i));
    };
    std::vector<Ints> data(400);
    Calls calls;
    for (std::size_t member = 0; member < data.size(); ++member) {
      for (std::size_t i = 0; i < 300 + member; ++i) data[member].push_back(value(world.rank(), member, i));
      calls.push_back(summing(data[member]));
    }
    world.run_coalesced(calls);
    for (std::size_t member = 0; member < data.size(); ++member) {
      for (std::size_t i = 0; i < data[member].size(); ++i) ASSERT_EQ(data[member][i], 6 * value(0, member, i));
    }
  });
}

TEST(Coalesced, NeighboursKeepTheirOwnDtypeOpRootFactorAndFunction) {
  on_ranks({.size = 2}, [](const Group& world) {
    const int rank = world.rank();
    const auto own = static_cast<float>(rank);
    std::vector<float> floats{1 + own, 3 + own, 5 + own, 7 + own, 9 + own, 11 + own, 13 + own, 15 + own};
    Ints ints{-1 - rank, 20 + rank, 30 + rank, 40 + rank};
    const auto real = [&](std::size_t at, Reduction op) -> Call {
      return {Kind::all_reduce, std::span(floats).subspan(at, 1), std::span(floats).subspan(at, 1), std::move(op)};
    };
    const auto whole = [&](std::size_t at) { return std::span(ints).subspan(at, 1); };
    const Calls calls{real(0, Op::max),
                      real(1, Op::sum),
                      summing(whole(0)),
                      real(2, Reduction::premul_sum(2)),
                      real(3, Reduction::premul_sum(rank == 0 ? 2 : 3)),
                      real(4, Reduction::custom<float>(std::plus(), "same")),
                      real(5, Reduction::custom<float>(std::multiplies(), "same")),
                      {Kind::broadcast, whole(1), {}, {}, 0},
                      {Kind::broadcast, whole(2), {}, {}, 1},
                      {Kind::broadcast, std::span(floats).last(2), {}, {}, 1},
                      {Kind::barrier},
                      {Kind::reduce, whole(3), whole(3), {}, 1}};
    world.run_coalesced(calls);
    EXPECT_EQ(floats, (std::vector<float>{2, 7, 22, 38, 19, 132, 14, 16}));
    EXPECT_EQ(ints, (Ints{-3, 20, 31, rank == 1 ? 81 : 40}));
  });
}

TEST(Coalesced, ShortCallsTravelTogetherAndLongOnesFromWhereTheyLie) {
  Ints data(100'000);
  Calls calls;
  for (std::size_t at = 0; at < 1600; at += 16) calls.push_back(summing(std::span(data).subspan(at, 16)));
  calls.push_back(summing(std::span(data).subspan(1600)));
  Calls made;
  comm::Coalescer([&](const Call& call) { made.push_back(call); }, 0, 2, 4096).run(calls);
  ASSERT_EQ(made.size(), 2);
  EXPECT_EQ(made[0].input.flat.count, 1600);
  EXPECT_EQ(made[1].input.flat.data, &data[1600]);
}

using Make = std::function<Calls(std::span<std::int32_t> data, int rank)>;

/// Rank 1 of 3 is the odd one, and no rank's memory changes.
void expect_mismatch(const std::string& part, const Make& make) {
  SCOPED_TRACE(part);
  on_ranks({.size = 3}, [&](const Group& world) {
    const Ints before = pattern(200'000, world.rank());
    Ints data = before;
    EXPECT_TRUE(throws([&] { world.run_coalesced(make(data, world.rank())); }, "Mismatch", {1}, part));
    EXPECT_TRUE(data == before);
  });
}

/// Sums of consecutive parts of `data`.
Calls sums(std::span<std::int32_t> data, const std::vector<std::size_t>& counts) {
  Calls calls;
  for (const std::size_t count : counts)
    calls.push_back(summing(std::exchange(data, data.subspan(count)).first(count)));
  return calls;
}

TEST(Coalesced, AnyDifferenceIsAMismatchBeforeAnyOutputIsWritten) {
  using Counts = std::vector<std::size_t>;
  expect_mismatch(
      "call 1: ranks disagree about calls[0] of 2 coalesced\n  ranks 0, 2  all_reduce int32[3] sum\n"
      "  rank 1      all_reduce int32[5] sum    (host ",
      [](auto data, int rank) {
        return sums(data, rank == 1 ? Counts{5, 3} : Counts{3, 5});
      });
  expect_mismatch(
      "ranks 0, 2  coalesced, 2 calls: all_reduce int32[3] sum; all_reduce int32[5] sum\n"
      "  rank 1      coalesced, 3 calls: ",
      [](auto data, int rank) {
        return sums(data, rank == 1 ? Counts{3, 5, 0} : Counts{3, 5});
      });
  expect_mismatch("coalesced, 0 calls", [](auto data, int rank) { return sums(data, Counts(rank == 1 ? 0 : 900, 2)); });
  expect_mismatch("calls[700] of 900", [](auto data, int rank) {
    Calls calls = sums(data, Counts(900, 200));
    if (rank == 1) calls[700].reduction = Op::max;
    return calls;
  });
  // A long all_gather copies a rank's own block before it hears from any other.
  expect_mismatch("broadcast int32[4] root 1", [](auto data, int rank) {
    return Calls{{Kind::all_gather, data.first(90'000), data.last(30'000)},
                 {Kind::broadcast, data.subspan(90'000, 4), {}, {}, rank == 1 ? 1 : 0}};
  });
  expect_mismatch("calls[1] of 3 coalesced\n  gather int32 root 0: rank 1 sends 5 elements to rank 0, which expects 3",
                  [](auto data, int rank) {
                    return Calls{summing(data.subspan(100, 1)),
                                 {Kind::gather, data.first(9), data.last(rank == 1 ? 5 : 3)},
                                 {Kind::gather, data.subspan(9, 15), data.last(rank == 1 ? 3 : 5)}};
                  });
  expect_mismatch("coalesced, refused: calls[1] (broadcast): root 7 is out of range", [](auto data, int rank) {
    return Calls{summing(data.first(2)), {Kind::broadcast, data.last(2), {}, {}, rank == 1 ? 7 : 0}};
  });
}

TEST(Coalesced, AListIsNotTheCallThatItIsPackedInto) {
  on_ranks({.size = 3}, [](const Group& world) {
    Ints data(8);
    const auto call = [&] { world.rank() == 1 ? world.all_reduce(data) : world.run_coalesced(sums(data, {3, 5})); };
    EXPECT_TRUE(throws(call, "Mismatch", {1}, "rank 1      all_reduce int32[8] sum"));
  });
}

TEST(Coalesced, ARefusedListTakesOneTurnAndNamesTheCall) {
  on_ranks({.size = 2}, [](const Group& world) {
    Ints storage(100, 1 + world.rank());
    const std::span data(storage);
    const auto refused = [&](const Calls& calls, const std::string& part) {
      return throws([&] { world.run_coalesced(calls); }, "InvalidArgument", {}, part);
    };
    world.run_coalesced({});
    world.run_coalesced(sums(data, {1, 2, 3}));
    const Buffer on_device(storage.data(), 4, Dtype::int32, {.type = DeviceType::cuda});
    EXPECT_TRUE(refused({{}, summing(on_device)},
                        "call 3 (coalesced): calls[1] (all_reduce): only host memory can be coalesced, not cuda"));
    EXPECT_TRUE(refused({{.refusal = "a reason"}}, "call 4 (coalesced): calls[0] (barrier): a reason"));
    EXPECT_TRUE(refused({{.backend = Backend::ccl}}, "\"ccl\" does not serve coalesced calls"));
    EXPECT_TRUE(refused({summing(data.subspan(3, 4)), summing(data.last(4)), summing(data.first(4))},
                        "the output of calls[2] overlaps the output of calls[0]"));
    // The first call is in place, and its input reaches further than the second's.
    EXPECT_TRUE(refused({{Kind::reduce_scatter, data.subspan(10UL * world.rank(), 10), data.first(20)},
                         {Kind::all_reduce, data.last(2), data.subspan(9, 2)}},
                        "the output of calls[0] overlaps the input of calls[1]"));

    const Calls sharing{{Kind::all_reduce, data.subspan(10, 1), data.last(1)},
                        {Kind::all_reduce, data.subspan(11, 1), data.last(1), Op::max}};
    world.run_coalesced(sharing);
    EXPECT_EQ(storage[10], 3);
    EXPECT_EQ(storage[11], 2);
    EXPECT_TRUE(throws([&] { world.broadcast(data, world.rank()); }, "Mismatch", {0, 1}, "call 8: coalesced, 2 calls"));
  });
}

TEST(Coalesced, TheFirstCallsTimeoutCounts) {
  on_ranks({.size = 2}, [](const Group& world) {
    const Calls calls{{.timeout = 100ms}, {.timeout = 60s}};
    if (world.rank() == 0) {
      EXPECT_TRUE(throws([&] { world.run_coalesced(calls); }, "Timeout", {1}, "call 1 (coalesced): timed out after"));
    }
    line_up();
  });
}

TEST(Coalesced, EveryOwnerIsHeldUntilTheListIsComplete) {
  on_ranks({.size = 2}, [](const Group& world) {
    std::vector<std::weak_ptr<Ints>> owners;
    Calls calls;
    for (int member = 0; member < 3; ++member) {
      const auto data = std::make_shared<Ints>(10, member);
      owners.push_back(data);
      calls.push_back({.kind = Kind::all_reduce, .output = *data, .input = *data, .owner = data});
    }
    const auto released = [&] { return std::ranges::count_if(owners, [](auto& owner) { return owner.expired(); }); };
    if (world.rank() == 1) line_up();
    const Work work = world.start_coalesced(std::move(calls));
    if (world.rank() == 0) {
      EXPECT_FALSE(work.wait(20ms));
      EXPECT_EQ(released(), 0);
      line_up();
    }
    world.run_coalesced({});  // Which waits its turn.
    EXPECT_TRUE(work.test());
    world.shutdown();
    EXPECT_EQ(released(), 3);
  });
}

}  // namespace
}  // namespace colligo::test
