// What only a large host chooses by itself: helper threads, the tree of posts, and NUMA nodes.
#include <linux/mempolicy.h>
#include <sys/syscall.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "support/ranks.hpp"
#include "transport/shm/numa.hpp"

namespace colligo::test {
namespace {

using host::Tuning;

int threads_named(const std::string& wanted) {
  int count = 0;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    count += name == wanted ? 1 : 0;
  }
  return count;
}

TEST(LargeHost, OnlyALongCallStartsHelpers) {
  const Tuning tuning = Tuning::choose(2, {.own_cores = 16});
  on_ranks({.size = 2, .tuning = tuning}, [&](const Group& world) {
    for (const std::size_t bytes : {tuning.least_for_hands - 4, tuning.least_for_hands + 4}) {
      std::vector<std::int32_t> data = pattern(bytes / 4, world.rank());
      std::vector<std::int32_t> expected = pattern(data.size(), 0);
      std::ranges::transform(expected, pattern(data.size(), 1), expected.begin(), std::plus());
      world.all_reduce(data);
      EXPECT_TRUE(data == expected);
      const int helpers = bytes < tuning.least_for_hands ? 0 : tuning.hands - 1;
      for (const Deadline named(10s); threads_named("colligo-hand") < helpers && !named.passed();) sched_yield();
      EXPECT_EQ(threads_named("colligo-hand"), helpers);
    }
  });
}

TEST(LargeHost, RanksOwnOnlyTheCoresThatNoOtherMayUse) {
  cpu_set_t all;
  sched_getaffinity(0, sizeof all, &all);
  const host::Segment seats = host::map_memory(host::create_memory(host::Roster::bytes_for(2)));
  host::Roster::format(seats, 2);
  const host::Roster first(seats, {{}, {}}, 0);
  const host::Roster second(seats, {{}, {}}, 1);
  EXPECT_EQ(first.hardware().own_cores, 0);
  EXPECT_EQ(first.hardware().crowded, CPU_COUNT(&all) < 2);

  const host::Segment seat = host::map_memory(host::create_memory(host::Roster::bytes_for(1)));
  host::Roster::format(seat, 1);
  EXPECT_EQ(host::Roster(seat, {{}}, 0).hardware().own_cores, CPU_COUNT(&all));
}

TEST(LargeHost, TheTreeCarriesSumsAndMismatchesFromEveryLeaf) {
  constexpr int ranks = 33;
  on_ranks({.size = ranks, .tuning = Tuning::choose(ranks, {})}, [](const Group& world) {
    for (int turn = 0; turn < 20; ++turn) {
      std::array value{world.rank() * turn};
      world.all_reduce(value);
      ASSERT_EQ(value[0], ranks * (ranks - 1) / 2 * turn);
    }
    for (const int odd : {0, 13, ranks - 1}) {
      const Group group = world.split(0).value();
      std::vector<int> data(world.rank() == odd ? 3 : 4);
      EXPECT_TRUE(throws([&] { group.broadcast(data, 5); }, "Mismatch", {odd}, "int32[3]"));
    }
  });
}

TEST(LargeHost, TheTreeBlamesNobodyWhoOnlyWaits) {
  Tuning tuning = Tuning::choose(5, {});
  tuning.fan_in = 2;
  on_ranks({.size = 5, .tuning = tuning, .victims = {2}}, [](const Group& world) {
    line_up();
    if (world.rank() == 2) raise(SIGKILL);
    EXPECT_TRUE(throws([&] { world.barrier(); }, "PeerLost", {2}, "has died"));
  });
}

TEST(LargeHost, MemorySitsWithItsReaders) {
  const host::Segment memory = host::map_memory(host::create_memory(host::Layout(nullptr, 3).bytes()));
  const host::Layout layout(memory.get(), 3);
  const auto node_at = [&](const std::vector<int>& nodes, int seat, const void* address) {
    for (const auto& [bytes, node] : host::sitings(layout, nodes, seat)) {
      if (address >= bytes.data() && address < bytes.data() + bytes.size()) return node;
    }
    return -1;
  };
  EXPECT_TRUE(host::sitings(layout, {4, 4, 4}, 1).empty());
  EXPECT_EQ(node_at({4, 7, 4}, 1, layout.ring(2, 1)), 7);
  EXPECT_EQ(node_at({4, 7, 4}, 1, layout.ring(1, 2)), -1);
  EXPECT_EQ(node_at({4, 7, 4}, 1, &layout.slot(1, 1).post), 4);
  EXPECT_EQ(node_at({4, 7, 4}, 0, &layout.slot(0, 1).post), -1);
  EXPECT_EQ(node_at({4, -1, 4}, 1, layout.ring(2, 1)), -1);

  // The kernel takes the wish, where it knows of nodes at all.
  cpu_set_t core{};
  CPU_SET(sched_getcpu(), &core);
  const int node = host::node_of(core);
  if (node >= 0) host::prefer({{layout.ring(0, 1), layout.ring_capacity()}, node});
  int policy = MPOL_DEFAULT;
  const bool known = syscall(SYS_get_mempolicy, &policy, nullptr, 0, layout.ring(0, 1), MPOL_F_ADDR) == 0;
  EXPECT_EQ(policy, known && node >= 0 ? MPOL_PREFERRED : MPOL_DEFAULT);
}

}  // namespace
}  // namespace colligo::test
