#pragma once

#include <climits>
#include <cstdint>
#include <string>

namespace colligo {

/// A control group's limit on CPU time, such as that of a Kubernetes container. It does not show in the CPU affinity.
struct CpuQuota {
  int cpus = INT_MAX;        ///< Rounded up to whole CPUs.
  std::uint64_t cgroup = 0;  ///< Equal for the processes on this host that share the quota.
};

/// The tightest quota of this process's control group and its ancestors, in version 1 or 2. Tests give a `root`.
CpuQuota cpu_quota(const std::string& root = "");

}  // namespace colligo
