#include "cores.hpp"

#include <fmt/core.h>

#include <fstream>
#include <map>

#include "base/descriptor.hpp"

namespace colligo::cli {

CpuMask mask_of(const Cpus& cpus) {
  CpuMask mask{};
  for (const int cpu : cpus) CPU_SET_S(cpu, sizeof mask, mask.data());
  return mask;
}

Cpus allowed_cpus() {
  CpuMask mask{};
  checked(sched_getaffinity(0, sizeof mask, mask.data()), "read the CPU affinity");
  Cpus cpus;
  for (int cpu = 0; cpu < std::ssize(mask) * CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof mask, mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

std::vector<Cpus> physical_cores(const Cpus& cpus, const std::string& topology) {
  std::map<std::pair<int, int>, Cpus> by_place;
  for (const int cpu : cpus) {
    const auto first_number = [&](const char* file, int otherwise) {
      int number = 0;
      return std::ifstream(fmt::format("{}/cpu{}/topology/{}", topology, cpu, file)) >> number ? number : otherwise;
    };
    by_place[{first_number("physical_package_id", 0), first_number("thread_siblings_list", cpu)}].push_back(cpu);
  }
  std::vector<Cpus> cores;
  cores.reserve(by_place.size());
  for (auto& [place, threads] : by_place) cores.push_back(std::move(threads));
  return cores;
}

std::vector<Cpus> share_out(const std::vector<Cpus>& cores, int ranks) {
  std::vector<Cpus> units = cores;
  if (std::ssize(units) < ranks) {
    units.clear();
    for (const Cpus& core : cores) {
      for (const int cpu : core) units.push_back({cpu});
    }
  }
  if (std::ssize(units) < ranks) return {};
  std::vector<Cpus> shares(ranks);
  for (std::size_t unit = 0; unit < units.size(); ++unit) {
    Cpus& share = shares[unit * shares.size() / units.size()];
    share.insert(share.end(), units[unit].begin(), units[unit].end());
  }
  return shares;
}

}  // namespace colligo::cli
