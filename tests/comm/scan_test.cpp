// Prefix reductions: short and long, and in order with the group's other collectives.
#include <colligo/scan.hpp>

#include "support/ranks.hpp"

namespace colligo::test {
namespace {

/// The wrapped sum of the patterns of the first `ranks` ranks.
std::vector<std::int32_t> sum_of_patterns(std::size_t count, int ranks) {
  std::vector<std::int32_t> total(count);
  for (int rank = 0; rank < ranks; ++rank) {
    const std::vector<std::int32_t> term = pattern(count, rank);
    for (std::size_t i = 0; i < count; ++i) total[i] = static_cast<std::int32_t>(std::int64_t{total[i]} + term[i]);
  }
  return total;
}

TEST(Scan, GivesEachRankItsPrefixBeforeLaterCollectivesRun) {
  on_ranks({.size = 5}, [](const Group& world) {
    for (const std::size_t count : {0, 2, 30'001}) {
      std::vector<std::int32_t> data = pattern(count, world.rank());
      std::vector<std::int32_t> before(count, -1);
      scan(world, before, data, Op::sum, {.exclusive = true});
      EXPECT_EQ(before, sum_of_patterns(count, world.rank()));

      const Work work = scan_async(world, data, data);
      world.broadcast(data, 3);
      work.wait();
      EXPECT_EQ(data, sum_of_patterns(count, 4));
    }
  });
}

TEST(Scan, NamesTheRankWhoseScanDiffers) {
  on_ranks({.size = 3}, [](const Group& world) {
    std::vector<std::int32_t> data(4);
    const ScanOptions options{.exclusive = world.rank() == 2};
    EXPECT_TRUE(throws([&] { scan(world, data, data, Op::sum, options); }, "Mismatch", {2}, "exclusive scan (sum)"));
  });
}

}  // namespace
}  // namespace colligo::test
