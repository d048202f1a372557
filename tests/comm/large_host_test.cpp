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

using shm::Tuning;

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
    for (const std::size_t bytes : {tuning.least_for_threads - 4, tuning.least_for_threads + 4}) {
      std::vector<std::int32_t> data = pattern(bytes / 4, world.rank());
      std::vector<std::int32_t> expected = pattern(data.size(), 0);
      std::ranges::transform(expected, pattern(data.size(), 1), expected.begin(), std::plus());
      world.all_reduce(data);
      EXPECT_TRUE(data == expected);
      const int helpers = bytes < tuning.least_for_threads ? 0 : tuning.copy_threads - 1;
      for (const Deadline named(10s); threads_named("colligo-copy") < helpers && !named.passed();) sched_yield();
      EXPECT_EQ(threads_named("colligo-copy"), helpers);
    }
  });
}

TEST(LargeHost, RanksOwnOnlyTheCoresThatNoOtherMayUse) {
  cpu_set_t all;
  sched_getaffinity(0, sizeof all, &all);
  const shm::Segment local_ranks = shm::map_memory(shm::create_memory(fault::LocalLiveness::bytes_for(2)));
  fault::LocalLiveness::format(local_ranks, 2);
  const fault::LocalLiveness first(local_ranks, {{}, {}}, 0);
  const fault::LocalLiveness second(local_ranks, {{}, {}}, 1);
  EXPECT_EQ(first.hardware().own_cores, 0);
  EXPECT_EQ(first.hardware().oversubscribed, CPU_COUNT(&all) < 2);

  const shm::Segment local_rank = shm::map_memory(shm::create_memory(fault::LocalLiveness::bytes_for(1)));
  fault::LocalLiveness::format(local_rank, 1);
  EXPECT_EQ(fault::LocalLiveness(local_rank, {{}}, 0).hardware().own_cores, CPU_COUNT(&all));
}

TEST(LargeHost, TheTreeCarriesSumsAndMismatchesFromEveryLeaf) {
  constexpr int ranks = 33;
  on_ranks({.size = ranks, .tuning = Tuning::choose(ranks, {})}, [](const Group& world) {
    for (int op_monitor = 0; op_monitor < 20; ++op_monitor) {
      std::array value{world.rank() * op_monitor};
      world.all_reduce(value);
      ASSERT_EQ(value[0], ranks * (ranks - 1) / 2 * op_monitor);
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
  const shm::Segment memory = shm::map_memory(shm::create_memory(shm::Layout(nullptr, 3).bytes()));
  const shm::Layout layout(memory.get(), 3);
  const shm::Segment ring_memory = shm::map_memory(shm::create_memory(shm::RingLayout(nullptr, 3).bytes()));
  const shm::RingLayout rings(ring_memory.get(), 3);
  const auto node_at = [](const auto& within, const std::vector<int>& nodes, int local_rank, const void* address) {
    const auto placement = shm::placement_of(within, nodes, local_rank);
    if (!placement) return -1;
    const auto [bytes, node] = *placement;
    return address >= bytes.data() && address < bytes.data() + bytes.size() ? node : -1;
  };
  EXPECT_FALSE(shm::placement_of(layout, {4, 4, 4}, 1));
  EXPECT_FALSE(shm::placement_of(rings, {4, 4, 4}, 1));
  EXPECT_EQ(node_at(rings, {4, 7, 4}, 1, rings.ring(2, 1)), 7);
  EXPECT_EQ(node_at(rings, {4, 7, 4}, 1, rings.ring(1, 2)), -1);
  EXPECT_EQ(node_at(layout, {4, 7, 4}, 1, &layout.slot(1, 1).post), 4);
  EXPECT_EQ(node_at(layout, {4, 7, 4}, 0, &layout.slot(0, 1).post), -1);
  EXPECT_EQ(node_at(rings, {4, -1, 4}, 1, rings.ring(2, 1)), -1);

  // The kernel takes the wish, where it knows of nodes at all.
  cpu_set_t core{};
  CPU_SET(sched_getcpu(), &core);
  const int node = shm::node_of(core);
  if (node >= 0) shm::prefer({{rings.ring(0, 1), rings.ring_capacity()}, node});
  int policy = MPOL_DEFAULT;
  const bool known = syscall(SYS_get_mempolicy, &policy, nullptr, 0, rings.ring(0, 1), MPOL_F_ADDR) == 0;
  EXPECT_EQ(policy, known && node >= 0 ? MPOL_PREFERRED : MPOL_DEFAULT);
}

}  // namespace
}  // namespace colligo::test
