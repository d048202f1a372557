// All of a job's groups send through the same rings and connections. None may hold up or disturb another.
#include <sys/socket.h>

#include <filesystem>
#include <set>

#include "support/ranks.hpp"

namespace colligo::test {
namespace {

/// Rank 0 sends `count` elements to rank 1, which checks them.
void pass_message(const Group& group, std::size_t count, int seed) {
  std::vector<std::int32_t> data = pattern(count, seed + group.rank());
  if (group.rank() == 0) return group.send(data, 1);
  group.recv(data, 0);
  EXPECT_EQ(data, pattern(count, seed));
}

TEST(SharedEngine, MessagesMatchOnlyWithinTheirGroup) {
  on_ranks({.size = 3}, [](const Group& world) {
    // The ranks have made different numbers of groups, so they number the same group's context differently.
    for (int i = 0; i < world.rank(); ++i) world.subgroup({world.rank()});
    const std::array groups{world, world.subgroup({2, 0, 1}), world.subgroup({1, 2, 0})};
    for (const std::size_t count : {3, 5000, 300'000}) {
      std::vector<std::vector<std::int32_t>> sent;
      std::vector<Work> sends;
      sent.reserve(groups.size());
      for (const Group& group : groups) {
        sent.push_back(pattern(count, 10 * static_cast<int>(sent.size()) + group.rank()));
        sends.push_back(group.send_async(sent.back(), (group.rank() + 1) % 3));
      }
      for (int i = 2; i >= 0; --i) {
        std::vector<std::int32_t> received(count);
        const int source = groups[i].recv(received, any_source, {.tag = any_tag}).source;
        EXPECT_EQ(source, (groups[i].rank() + 2) % 3);
        EXPECT_EQ(received, pattern(count, 10 * i + source));
      }
      wait_all(sends);
    }
  });
}

TEST(SharedEngine, ShortSendsOfManyGroupsEndWhileTheReceiverMakesNoCall) {
  on_ranks({.size = 2, .timeout = 20s}, [](const Group& world) {
    constexpr int messages = 20;  // Within one group's credit. Together the groups send several rings' worth.
    std::vector<Group> groups;
    while (groups.size() < 12) groups.push_back(world.subgroup({0, 1}));
    if (world.rank() == 1) line_up();
    int seed = 0;
    for (const Group& group : groups) {
      for (int i = 0; i < messages; ++i) pass_message(group, 4000, seed += 2);
    }
    if (world.rank() == 0) line_up();
    world.barrier();
  });
}

TEST(SharedEngine, AGroupWhoseMessagesNobodyReceivesHoldsUpNoOther) {
  on_ranks({.size = 2}, [](const Group& world) {
    const Group flooded = world.subgroup({0, 1});
    const std::vector<std::int32_t> flood = pattern(2000, 1);
    for (int i = 0; world.rank() == 0 && i < 5000; ++i) flooded.send_async(flood, 1);
    for (const std::size_t count : {1, 2000, 500'000}) pass_message(world, count, 7);
    world.barrier();
    flooded.abort("enough");
    flooded.shutdown();
    pass_message(world, 2000, 9);
  });
}

TEST(SharedEngine, AGroupThatFailsHalfwayThroughAMessageDisturbsNoOther) {
  on_ranks({.size = 2}, [](const Group& world) {
    for (int round = 0; round < 10; ++round) {
      const Group doomed = world.subgroup({0, 1});
      std::vector<std::int32_t> data = pattern(2'000'000, world.rank());
      const Work work = world.rank() == 0 ? doomed.send_async(data, 1) : doomed.recv_async(data, 0);
      pass_message(world, std::size_t{20'000} * round, round);
      if (world.rank() == round % 2) doomed.abort("halfway");
      caught([&] { work.wait(); });

      // Packets of the failed group may still be on their way. They must not reach its buffer, or the next group.
      data = pattern(data.size(), 5);
      pass_message(world.subgroup({0, 1}), 300'000, round);
      EXPECT_TRUE(data == pattern(data.size(), 5));
      world.barrier();
    }
  });
}

TEST(SharedEngine, ARankThatLeavesOneGroupIsMissedThereThoughItsConnectionStays) {
  on_ranks({.size = 2, .timeout = 20s}, [](const Group& world) {
    const Group group = world.subgroup({0, 1});
    pass_message(group, 100, 3);
    if (world.rank() == 0) group.shutdown();
    std::array<int, 1> never{};
    if (world.rank() == 1) {
      EXPECT_TRUE(throws([&] { group.recv(never, 0); }, "PeerLost", {0}, "has left the group"));
    }
    world.barrier();
    pass_message(world, 100, 5);
  });
}

TEST(SharedEngine, AGroupThatIsMadeAfterAConnectionHasBrokenConnectsAgain) {
  const auto sockets = [] {
    std::set<int> open;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      std::error_code closed_meanwhile;
      if (entry.is_socket(closed_meanwhile)) open.insert(std::stoi(entry.path().filename()));
    }
    return open;
  };
  on_ranks({.size = 2, .hosts = {0, 1}}, [&](const Group& world) {
    world.barrier();
    const std::set<int> before = sockets();
    line_up();
    pass_message(world, 100, 3);
    line_up();
    if (world.rank() == 0) {
      for (const int socket : sockets()) {
        if (!before.contains(socket)) shutdown(socket, SHUT_RDWR);
      }
    }
    EXPECT_EQ(caught([&] { pass_message(world, 100, 5); }).type, "PeerLost");
    const Group again = world.shrink();
    ASSERT_EQ(again.size(), 2);
    for (const std::size_t count : {100, 300'000}) pass_message(again, count, 7);
    again.barrier();
  });
}

}  // namespace
}  // namespace colligo::test
