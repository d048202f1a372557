// Groups on pretend hosts, whose collectives share their runtime's connections.
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <filesystem>
#include <random>
#include <set>
#include <thread>

#include "support/ranks.hpp"
#include "util/deadline.hpp"

namespace colligo::test {
namespace {

std::ptrdiff_t entries(const char* folder) { return std::distance(std::filesystem::directory_iterator(folder), {}); }

std::vector<std::int32_t> sum_of_patterns(std::size_t count, int seed, int ranks) {
  std::vector<std::int32_t> sum(count);
  for (int rank = 0; rank < ranks; ++rank)
    std::ranges::transform(sum, pattern(count, seed + rank), sum.begin(), std::plus());
  return sum;
}

void check_a_sum(const Group& group, std::size_t count, int seed) {
  std::vector<std::int32_t> values = pattern(count, seed + group.rank());
  group.all_reduce(values);
  EXPECT_TRUE(values == sum_of_patterns(count, seed, group.size()));
}

TEST(ManyGroups, AThousandIdleOnesHoldAsManyThreadsAndDescriptorsAsTen) {
  on_ranks({.size = 3, .hosts = {0, 1, 2}}, [](const Group& world) {
    const auto census = [] { return std::pair(entries("/proc/self/task"), entries("/proc/self/fd")); };
    std::vector<Group> groups;
    const auto grow_to = [&](int count) {
      for (int seed = static_cast<int>(groups.size()); seed < count; ++seed) {
        const Group& group = groups.emplace_back(world.subgroup({2, 0, 1}));
        check_a_sum(group, 3, seed);
        check_a_sum(group, 10'000, seed);  // Long enough to connect every pair of ranks.
        const int previous = (group.rank() + 2) % 3;
        const std::vector<std::int32_t> sent = pattern(3, seed + group.rank());
        std::vector<std::int32_t> received(3);
        group.sendrecv(sent, (group.rank() + 1) % 3, received, previous);
        EXPECT_EQ(received, pattern(3, seed + previous));
      }
      line_up();
    };
    grow_to(10);
    const auto [threads, descriptors] = census();
    grow_to(1000);
    // The control thread takes a moment to close the connections of a rank that has asked about a slow call.
    for (const Deadline deadline(30s); !deadline.passed(); std::this_thread::sleep_for(10ms)) {
      if (census().first <= threads && census().second <= descriptors) break;
    }
    EXPECT_LE(census().first, threads);
    EXPECT_LE(census().second, descriptors);
    for (int seed = 0; seed < 1000; seed += 50) check_a_sum(groups[seed], 10'000, seed);
  });
}

TEST(ManyGroups, RunAtOnceInADifferentOrderOnEachRank) {
  on_ranks({.size = 4, .hosts = {0, 1, 1, 2}}, [](const Group& world) {
    const std::array<std::size_t, 6> counts{1, 8000, 9000, 300'000, 1'000'000, 0};
    std::vector<Group> groups;
    while (groups.size() < counts.size()) groups.push_back(*world.split(0));
    std::mt19937 random(world.rank());
    std::array order{0, 1, 2, 3, 4, 5};
    for (int round = 0; round < 5; ++round) {
      std::array<std::vector<std::int32_t>, 6> values;
      std::vector<Work> works;
      std::ranges::shuffle(order, random);
      for (const int i : order) {
        values[i] = pattern(counts[i], 10 * i + round + world.rank());
        works.push_back(groups[i].all_reduce_async(values[i]));
      }
      wait_all(works);
      for (const int i : order) EXPECT_TRUE(values[i] == sum_of_patterns(counts[i], 10 * i + round, world.size()));
    }
  });
}

TEST(ManyGroups, OnesThatAreAbortedInMidTransferHarmNoOther) {
  on_ranks({.size = 3, .hosts = {0, 1, 2}}, [](const Group& world) {
    for (int round = 0; round < 9; ++round) {
      const Group doomed = *world.split(0);
      std::vector<std::int32_t> values(6'000'000);
      std::vector<Work> works;
      while (works.size() < 3) {
        works.push_back(round % 2 == 0 ? doomed.all_reduce_async(values) : doomed.broadcast_async(values, 1));
      }
      check_a_sum(world, 100'000, round);
      if (world.rank() == round % 3) {
        doomed.abort("enough");
      } else {
        works.push_back(doomed.barrier_async());
      }
      check_a_sum(world, 100'000, round + 1);
      for (const Work& work : works) caught([&] { work.wait(); });
      EXPECT_TRUE(throws([&] { doomed.barrier(); }, "Aborted", {round % 3}, "enough"));
      check_a_sum(world, 100'000, round + 2);
    }
  });
}

// The connection stays open and busy, so neither its end nor its silence can tell that the rank has left.
TEST(ManyGroups, ARankThatLeavesOneIsNamedWhileAnotherIsBusy) {
  for (const bool invariant : {false, true}) {
    const auto adjust = [&](Options& options) { options.placement_invariant = invariant; };
    on_ranks({.size = 3, .adjust = adjust, .hosts = {0, 0, 1}}, [&](const Group& world) {
      const int leaver = invariant ? 1 : 2;
      const Group left = *world.split(0);
      check_a_sum(left, 10'000, 0);
      std::optional<Work> work;
      world.rank() == leaver ? left.shutdown() : static_cast<void>(work = left.barrier_async());
      for (std::array waiting{1}; waiting[0] > 0; world.all_reduce(waiting)) waiting[0] = work && !work->test() ? 1 : 0;
      if (work) {
        EXPECT_TRUE(throws([&] { work->wait(); }, "PeerLost", {leaver}, "has left the group"));
      }
    });
  }
}

std::set<int> tcp_sockets() {
  std::set<int> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int descriptor = std::stoi(entry.path().filename());
    sockaddr_storage peer{};
    socklen_t size = sizeof peer;
    if (getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &size) == 0 && peer.ss_family != AF_UNIX)
      found.insert(descriptor);
  }
  return found;
}

std::uint64_t bytes_received(int socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
  return info.tcpi_bytes_received;
}

TEST(ManyGroups, AShrunkGroupConnectsAgainAfterAConnectionHasBroken) {
  for (const int breaker : {0, 1}) {
    on_ranks({.size = 2, .hosts = {0, 1}}, [&](const Group& world) {
      check_a_sum(world, 1'000'000, 0);
      line_up();
      if (world.rank() == breaker) shutdown(std::ranges::max(tcp_sockets(), {}, bytes_received), SHUT_RDWR);
      line_up();
      EXPECT_EQ(caught([&] { world.barrier(); }).type, "PeerLost");
      const Group shrunk = world.shrink();
      ASSERT_EQ(shrunk.size(), 2);
      check_a_sum(shrunk, 1'000'000, 1);
    });
  }
}

}  // namespace
}  // namespace colligo::test
