// A program may close its standard streams. What it prints must then not land in Colligo's memory or sockets.
#include <fcntl.h>

#include <filesystem>

#include "support/ranks.hpp"

namespace colligo::test {
namespace {

TEST(StandardStreams, StayClosedWhateverTheLibraryOpens) {
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0}, std::vector{0, 0, 1}}) {
    before_init({.size = 3, .hosts = hosts}, [](const Options& options) {
      const auto folder = std::filesystem::temp_directory_path() / ("colligo-streams-" + std::to_string(getpid()));
      std::filesystem::create_directory(folder);
      setenv("COLLIGO_TRACE", folder.c_str(), 1);
      const std::array saved{dup(0), dup(1), dup(2)};
      for (int stream = 0; stream < 3; ++stream) close(stream);

      const Group world = join(options);
      const auto data = world.allocate<std::int32_t>(100'000);
      std::ranges::fill(data, world.rank());
      world.all_reduce(data);
      std::array<int, 1> value{world.rank()};
      std::array<int, 1> got{};
      world.sendrecv(value, (world.rank() + 1) % 3, got, (world.rank() + 2) % 3);
      world.barrier();
      // Other threads may be opening a descriptor right now, so give each number a few chances to be seen closed.
      std::array<bool, 3> closed{};
      for (int round = 0; round < 100; ++round) {
        for (int stream = 0; stream < 3; ++stream) closed.at(stream) |= fcntl(stream, F_GETFD) < 0;
        world.barrier();
      }

      for (int stream = 0; stream < 3; ++stream) dup2(saved.at(stream), stream);
      EXPECT_EQ(closed, (std::array{true, true, true}));
      EXPECT_FALSE(std::filesystem::is_empty(folder)) << "no trace file was opened";
      EXPECT_EQ(std::ranges::count(data, 3), data.size());
      std::filesystem::remove_all(folder);
    });
  }
}

}  // namespace
}  // namespace colligo::test
