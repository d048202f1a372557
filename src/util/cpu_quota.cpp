#include "util/cpu_quota.hpp"

#include <sys/stat.h>

#include <fstream>

namespace colligo {
namespace {

void tighten(CpuQuota& tightest, const std::string& folder) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  std::ifstream(folder + "/cpu.max") >> quota >> period;  // Without a limit, the first word is "max".
  if (period == 0) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;  // Without a limit, -1.
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return;
  const std::int64_t cpus = (quota - 1) / period + 1;
  if (struct stat status{}; cpus <= tightest.cpus && stat(folder.c_str(), &status) == 0) {
    tightest = {static_cast<int>(cpus), status.st_ino};
  }
}

}  // namespace

CpuQuota cpu_quota(const std::string& root) {
  CpuQuota tightest;
  std::ifstream list(root + "/proc/self/cgroup");
  std::string number;
  std::string controllers;
  std::string path;
  while (std::getline(list, number, ':') && std::getline(list, controllers, ':') && std::getline(list, path)) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const std::string mount = root + (controllers.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    // Ends at the mount point, which in a container is the container's own group, whatever `path` says.
    for (auto end = path.size(); end != std::string::npos; end = path.rfind('/')) {
      path.resize(end);
      tighten(tightest, mount + path);
    }
  }
  return tightest;
}

}  // namespace colligo
