#include "run/cores.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <cstring>
#include <fstream>
#include <map>
#include <set>
#include <sstream>

#include "bootstrap/entries.hpp"
#include "util/descriptor.hpp"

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

std::vector<Cpus> parse_cpu_lists(const std::string& text) {
  const auto wrong = [&](const std::string& part) {
    return InvalidArgument(
        fmt::format("--cpu-bind must be none or read like list:0-3,8:4-7,9, and \"{}\" does not", part));
  };
  std::string_view rest = text;
  if (rest.starts_with("verbose,")) rest.remove_prefix(8);
  if (!rest.starts_with("list:")) throw wrong(text);
  std::vector<Cpus> shares;
  std::istringstream lists(std::string(rest.substr(5)) + ':');
  for (std::string list; std::getline(lists, list, ':');) {
    std::set<int> cpus;
    std::istringstream ranges(list + ',');
    for (std::string range; std::getline(ranges, range, ',');) {
      const auto dash = range.find('-');
      const auto first = bootstrap::parse_integer<unsigned>(range.substr(0, dash));
      const auto last = bootstrap::parse_integer<unsigned>(range.substr(dash + 1));
      if (!first || !last || *first > *last || *last >= sizeof(CpuMask) * 8) throw wrong(range.empty() ? text : range);
      for (unsigned cpu = *first; cpu <= *last; ++cpu) cpus.insert(static_cast<int>(cpu));
    }
    shares.emplace_back(cpus.begin(), cpus.end());
  }
  return shares;
}

std::string cpu_text(const Cpus& cpus) {
  std::string text;
  for (std::size_t first = 0, last = 0; first < cpus.size(); first = ++last) {
    while (last + 1 < cpus.size() && cpus[last + 1] == cpus[last] + 1) ++last;
    text += fmt::format("{}{}", first == 0 ? "" : ",", cpus[first]);
    if (last > first) text += fmt::format("-{}", cpus[last]);
  }
  return text;
}

void require_usable(const std::vector<Cpus>& shares) {
  // Finds the usable CPUs by asking for all and reading the mask back. The kernel silently drops those that are offline
  // or outside the job's control group.
  const CpuMask original = mask_of(allowed_cpus());
  CpuMask all;
  std::memset(all.data(), 0xff, sizeof all);
  sched_setaffinity(0, sizeof all, all.data());
  const Cpus usable = allowed_cpus();
  sched_setaffinity(0, sizeof original, original.data());
  for (const Cpus& share : shares) {
    if (std::ranges::includes(usable, share)) continue;
    throw InvalidArgument(
        fmt::format("--cpu-bind asks for CPUs {}, but this job may use only {}", cpu_text(share), cpu_text(usable)));
  }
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
