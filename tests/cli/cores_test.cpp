#include "run/cores.hpp"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "util/process.hpp"

namespace colligo::cli {
namespace {

using Shares = std::vector<Cpus>;

TEST(Cores, FollowSocketsAndSiblings) {
  // Even CPUs are on one socket and odd ones on the other; CPU n + 4 is the sibling of CPU n.
  const std::string root = testing::TempDir() + "colligo-test-" + random_token();
  for (int cpu = 0; cpu < 8; ++cpu) {
    const std::string folder = root + "/cpu" + std::to_string(cpu) + "/topology";
    std::filesystem::create_directories(folder);
    std::ofstream(folder + "/physical_package_id") << cpu % 2 << '\n';
    std::ofstream(folder + "/thread_siblings_list") << cpu % 4 << ',' << cpu % 4 + 4 << '\n';
  }
  const Shares cores = physical_cores({0, 1, 2, 3, 4, 5, 6, 7}, root);
  EXPECT_EQ(cores, (Shares{{0, 4}, {2, 6}, {1, 5}, {3, 7}}));
  EXPECT_EQ(share_out(cores, 2), (Shares{{0, 4, 2, 6}, {1, 5, 3, 7}}));
  EXPECT_EQ(physical_cores({1, 4, 5}, root), (Shares{{4}, {1, 5}}));
  std::filesystem::remove_all(root);
  EXPECT_EQ(physical_cores({1, 5}, root), (Shares{{1}, {5}}));
}

TEST(Cores, AreSharedOutWholeEvenlyAndInOrder) {
  for (int count = 1; count <= 24; ++count) {
    Shares cores(count);
    for (int core = 0; core < count; ++core) cores[core] = {2 * core, 2 * core + 1};
    EXPECT_TRUE(share_out(cores, 2 * count + 1).empty());
    for (int ranks = 1; ranks <= 2 * count; ++ranks) {
      const Shares shares = share_out(cores, ranks);
      ASSERT_EQ(std::ssize(shares), ranks);
      const int unit = ranks <= count ? 2 : 1;
      const int least = 2 * count / unit / ranks * unit;
      int next = 0;
      for (const Cpus& share : shares) {
        EXPECT_TRUE(std::ssize(share) == least || std::ssize(share) == least + unit) << count << " " << ranks;
        for (const int cpu : share) EXPECT_EQ(cpu, next++);
      }
      EXPECT_EQ(next, 2 * count);
    }
  }
}

}  // namespace
}  // namespace colligo::cli
