#include "util/cpu_quota.hpp"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <map>

#include "util/process.hpp"

namespace colligo {
namespace {

int cpus_given(const std::string& groups, const std::map<std::string, std::string>& files) {
  const std::filesystem::path root = testing::TempDir() + random_token();
  const auto write = [](const std::filesystem::path& path, const std::string& text) {
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text << '\n';
  };
  write(root / "proc/self/cgroup", groups);
  for (const auto& [path, text] : files) write(root / "sys/fs/cgroup" / path, text);
  const int cpus = cpu_quota(root).cpus;
  std::filesystem::remove_all(root);
  return cpus;
}

TEST(CpuQuota, IsTheTightestOfAGroupAndItsAncestors) {
  EXPECT_EQ(cpus_given("0::/", {{"cpu.max", "max 100000"}}), INT_MAX);
  EXPECT_EQ(cpus_given("0::/", {{"cpu.max", "250000 100000"}}), 3);
  EXPECT_EQ(cpus_given("0::/pod/box", {{"pod/cpu.max", "200000 100000"}, {"pod/box/cpu.max", "800000 100000"}}), 2);
  EXPECT_EQ(cpus_given("0::/pod/box", {{"pod/cpu.max", "max 100000"}, {"pod/box/cpu.max", "5000 100000"}}), 1);
}

TEST(CpuQuota, ReadsVersion1) {
  const std::string groups = "3:cpuset:/other\n2:cpu,cpuacct:/docker/box\n0::/";
  EXPECT_EQ(cpus_given(groups, {{"cpu/cpu.cfs_quota_us", "400000"}, {"cpu/cpu.cfs_period_us", "100000"}}), 4);
  EXPECT_EQ(cpus_given(groups, {{"cpu/cpu.cfs_quota_us", "-1"}, {"cpu/cpu.cfs_period_us", "100000"}}), INT_MAX);
}

}  // namespace
}  // namespace colligo
