#include <thread>

#include "support/ranks.hpp"

namespace colligo::test {
namespace {

/// Each member's rank in the job, as the members themselves report it.
std::vector<int> roll_call(const Group& group, const Group& world) {
  const std::array<int, 1> mine{world.rank()};
  std::vector<int> all(group.size());
  group.all_gather(all, mine);
  return all;
}

// With ranks as threads, this is how the thread sanitizer sees the RPC servers at work.
TEST(Subgroups, ShrinkLeavesOutARankThatHasLeftAndKeepsOneThatWasLate) {
  on_ranks({.size = 4}, [](const Group& world) {
    const Group group = world.subgroup({0, 1, 2, 3});
    line_up();
    if (world.rank() == 0) group.shutdown();
    if (world.rank() != 0) {
      const Group rest = group.shrink();
      EXPECT_EQ(rest.members(), (std::vector{1, 2, 3}));
      rest.barrier();
      if (world.rank() == 3) world.store()->get("late", 60s);
      if (world.rank() != 3) {
        EXPECT_EQ(caught([&] { rest.run({.timeout = 1s}); }).culprits, std::vector{2});
      }
      if (world.rank() == 2) world.store()->set("late", "1", 60s);
      EXPECT_EQ(rest.shrink().members(), rest.members());
    }
    world.barrier();
  });
}

TEST(Subgroups, AreOrderedAsListedAndOnlyMembersCall) {
  on_ranks({.size = 4}, [](const Group& world) {
    EXPECT_EQ(world.members(), (std::vector{0, 1, 2, 3}));
    if (world.rank() == 1) return;
    const Group three = world.subgroup({3, 0, 2});
    EXPECT_EQ(three.name(), "3,0,2");
    EXPECT_EQ(three.members(), (std::vector{3, 0, 2}));
    EXPECT_EQ(roll_call(three, world), three.members());
    EXPECT_EQ(three.local_rank(), world.local_rank());
    if (three.rank() == 1) return;
    const Group two = three.subgroup({2, 0});
    EXPECT_EQ(two.members(), (std::vector{2, 3}));
    EXPECT_EQ(roll_call(two, world), two.members());
  });
}

TEST(Subgroups, SplitByColourThenKeyThenRank) {
  on_ranks({.size = 6}, [](const Group& world) {
    const std::array colours{7, -1, 7, 0, 7, 0};
    const std::array keys{5, 0, -3, 1, 5, 0};
    const auto group = world.split(colours.at(world.rank()), keys.at(world.rank()));
    ASSERT_EQ(group.has_value(), world.rank() != 1);
    if (!group) return;
    EXPECT_EQ(roll_call(*group, world), colours.at(world.rank()) == 7 ? (std::vector{2, 0, 4}) : (std::vector{5, 3}));
  });
}

TEST(Subgroups, OfTheSameMembersAreDistinctAndOutliveTheirParent) {
  on_ranks({.size = 2}, [](const Group& world) {
    const std::array groups{world.subgroup({0, 1}), world.subgroup({0, 1})};
    world.shutdown();
    EXPECT_TRUE(throws([&] { world.barrier(); }, "Aborted", {}, "shut down"));
    EXPECT_TRUE(throws([&] { world.subgroup({0, 1}); }, "Aborted", {}, "shut down"));
    std::array<std::array<int, 1>, 2> values{{{1 + world.rank()}, {10 + world.rank()}}};
    const int first = world.rank();
    const Work work = groups.at(first).all_reduce_async(values.at(first));
    groups.at(1 - first).all_reduce(values.at(1 - first));
    work.wait();
    EXPECT_EQ(values[0][0], 3);
    EXPECT_EQ(values[1][0], 21);
  });
}

TEST(Subgroups, FormOnSeveralThreadsAtOnce) {
  on_ranks({.size = 3}, [](const Group& world) {
    const auto pair_with = [&](int other) {
      const std::vector<int> members{std::max(other, world.rank()), std::min(other, world.rank())};
      for (int i = 0; i < 10; ++i) EXPECT_EQ(roll_call(world.subgroup(members), world), members);
    };
    const std::array threads{std::jthread(pair_with, (world.rank() + 1) % 3),
                             std::jthread(pair_with, (world.rank() + 2) % 3)};
  });
}

TEST(Subgroups, ListedInDifferentOrdersAreAMismatch) {
  on_ranks({.size = 3}, [](const Group& world) {
    const std::vector<int> members = world.rank() == 0 ? std::vector{0, 1, 2} : std::vector{2, 1, 0};
    // Who is which rank is the very thing in dispute. Each host goes by the list of its lowest rank in the job.
    const std::vector<int> hosts = hosts_of(world);
    const Caught got = caught([&] { world.subgroup(members); });
    EXPECT_EQ(got.type, "Mismatch");
    EXPECT_NE(got.text.find("different orders"), std::string::npos);
    EXPECT_TRUE(hosts.empty() ? got.culprits == std::vector{0} : got.culprits.size() == 1) << got.text;
    world.barrier();
  });
}

TEST(Subgroups, NameAMemberThatDoesNotCome) {
  for (const int absent : {0, 2}) {
    before_init({.size = 3, .timeout = 1500ms}, [&](const Options& options) {
      line_up();  // The timeout limits init too.
      const Group world = join(options);
      const auto form = [&] { world.subgroup({2, 1, 0}); };
      EXPECT_TRUE(world.rank() == absent || throws(form, "Timeout", {2 - absent}, "while forming: timed out"));
      line_up();
    });
    on_ranks({.size = 3}, [&](const Group& world) {
      if (world.rank() == absent) return;
      EXPECT_TRUE(throws([&] { world.subgroup({2, 1, 0}); }, "PeerLost", {2 - absent}, "in the job"));
    });
  }
}

TEST(Subgroups, DoNotWaitForAMemberWhoHasLeftTheParent) {
  for (const int leaver : {0, 2}) {
    on_ranks({.size = 3}, [&](const Group& world) {
      if (world.rank() == leaver) world.shutdown();
      EXPECT_TRUE(world.rank() == leaver || throws(
                                                [&] {
                                                  world.subgroup({0, 1, 2});
                                                },
                                                "PeerLost", {leaver}, "while forming"));
      line_up();
    });
  }
}

TEST(Subgroups, DoNotWaitForAMemberWhoFoundTheParentFailed) {
  on_ranks({.size = 3}, [](const Group& world) {
    if (world.rank() == 1) {
      std::this_thread::sleep_for(50ms);
      world.abort("enough");
    }
    EXPECT_TRUE(throws([&] { world.subgroup({0, 1, 2}); }, "Aborted", {1}, "enough"));
    line_up();
  });
}

}  // namespace
}  // namespace colligo::test
