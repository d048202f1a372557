// The variables that oneCCL is given while it sets up.
#include "vendor/environment.hpp"

#include <gtest/gtest.h>

namespace colligo::test {
namespace {

std::vector<std::string> entries(char** list) {
  std::vector<std::string> all;
  while (*list != nullptr) all.emplace_back(*list++);
  return all;
}

TEST(Environment, UndoesItsOwnChangesAndNoOthers) {
  setenv("TEST_PRESET", "site=1", 1);
  setenv("TEST_PRESET_TOO", "kept", 1);
  {
    const plugin::Environment changed({{"TEST_PRESET", "ours"}, {"TEST_ADDED", ""}});
    EXPECT_STREQ(std::getenv("TEST_PRESET"), "ours");
    EXPECT_STREQ(std::getenv("TEST_ADDED"), "");
    setenv("TEST_OF_THE_LIBRARY", "its own", 1);
  }
  EXPECT_STREQ(std::getenv("TEST_PRESET"), "site=1");
  EXPECT_STREQ(std::getenv("TEST_PRESET_TOO"), "kept");
  EXPECT_STREQ(std::getenv("TEST_ADDED"), nullptr);
  EXPECT_STREQ(std::getenv("TEST_OF_THE_LIBRARY"), "its own");
}

TEST(Environment, LeavesEachListWholeForAThreadThatIsStillReadingIt) {
  setenv("TEST_PRESET", "site", 1);
  std::vector<std::pair<char**, std::vector<std::string>>> readers;
  for (int round = 0; round < 50; ++round) {
    readers.emplace_back(environ, entries(environ));
    const plugin::Environment changed({{"TEST_PRESET", "ours"}, {"TEST_ADDED", std::to_string(round)}});
    readers.emplace_back(environ, entries(environ));
  }
  for (const auto& [list, seen] : readers) ASSERT_TRUE(entries(list) == seen);
}

}  // namespace
}  // namespace colligo::test
