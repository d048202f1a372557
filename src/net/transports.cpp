#include "net/transports.hpp"

#include <fmt/format.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <colligo/error.hpp>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

#include "base/descriptor.hpp"
#include "base/plugins.hpp"
#include "net/fabrics.hpp"

namespace colligo::net {
namespace {

namespace fs = std::filesystem;

Plugin<UcxFabric> ucx_plugin;

template <class Load>
auto& with_advice(const char* advice, const Load& load) {
  try {
    return load();
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(fmt::format("{}; {}", error.what(), advice));
  }
}

UcxFabric& ucx() {
  return with_advice(
      "install UCX 1.13 or later (libucx-dev on Debian, ucx on conda-forge) and then Colligo",
      []() -> auto& { return ucx_plugin.load("ucx"); });
}

MpiFabric& mpi() {
  return static_cast<MpiFabric&>(with_advice(
      "install Open MPI or MPICH, or put the folder of your site's libmpi on LD_LIBRARY_PATH", rendezvous::mpi_plugin));
}

std::vector<std::string> rdma_ports() {
  std::vector<std::string> ports;
  std::error_code absent;
  if (!fs::exists("/dev/infiniband", absent)) return ports;  // Containers see the host's devices in /sys regardless.
  for (const auto& device : fs::directory_iterator("/sys/class/infiniband", absent)) {
    for (const auto& port : fs::directory_iterator(device.path() / "ports", absent)) {
      constexpr int active = 4;
      int state = 0;
      std::ifstream(port.path() / "state") >> state;
      if (state != active) continue;
      ports.push_back(fmt::format("{}:{}", device.path().filename().string(), port.path().filename().string()));
    }
  }
  return ports;
}

std::set<std::string> ip_interfaces(const std::string& reachable_at) {
  ifaddrs* first = nullptr;
  checked(getifaddrs(&first), "list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);

  std::set<std::string> up, known, plain;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    std::array<char, NI_MAXHOST> text{};
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_RUNNING) == 0 ||
        getnameinfo(entry->ifa_addr, sizeof(sockaddr_in6), text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
      continue;
    }
    const std::string_view address = text.data();
    if (address.starts_with("fe80:")) continue;
    up.insert(entry->ifa_name);
    if (address == reachable_at) known.insert(entry->ifa_name);
    std::error_code absent;
    const bool bridge = fs::exists(fs::path("/sys/class/net") / entry->ifa_name / "bridge", absent);
    if ((entry->ifa_flags & IFF_LOOPBACK) == 0 && !bridge) plain.insert(entry->ifa_name);
  }

  const auto setting = settings::read(settings::interface);
  if (!setting) return !known.empty() ? known : !plain.empty() ? plain : up;
  std::string words = *setting;
  std::ranges::replace(words, ',', ' ');
  std::istringstream list(words);
  std::set<std::string> chosen;
  for (std::string word; list >> word;) {
    if (up.contains(word)) chosen.insert(word);
  }
  if (chosen.empty()) {
    throw InvalidArgument(fmt::format("{}={} names no interface that is up; this host has {}", settings::interface,
                                      *setting, fmt::join(up, ", ")));
  }
  return std::ranges::includes(chosen, known) && !known.empty() ? known : chosen;
}

}  // namespace

void require(Backend transport) {
  if (transport == Backend::mpi) {
    mpi();
  } else {
    ucx();
  }
}

std::unique_ptr<Channel> open_channel(Backend transport, const ChannelOptions& options) {
  if (transport == Backend::mpi) return mpi().open(options.timeout);
  std::vector<std::string> devices = rdma_ports();
  std::ranges::copy(ip_interfaces(options.reachable_at), std::back_inserter(devices));
  return ucx().open(devices);
}

bool has_rdma() {
  if (rdma_ports().empty()) return false;
  try {
    ucx().load();
    return true;
  } catch (const InvalidArgument&) {
    return false;
  }
}

}  // namespace colligo::net
