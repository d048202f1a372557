#include "transport/plugins.hpp"

#include <fmt/core.h>
#include <ifaddrs.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <colligo/error.hpp>
#include <filesystem>
#include <fstream>

#include "bootstrap/addresses.hpp"
#include "transport/fabrics.hpp"
#include "util/descriptor.hpp"
#include "util/plugins.hpp"

namespace colligo::transport {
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
      "install Open MPI or MPICH, or put the folder of your site's libmpi on LD_LIBRARY_PATH", bootstrap::mpi_plugin));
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

/// Returns the one IP interface that UCX may use: that of `address`, or of the first allowed address. UCX assumes that
/// any interface reaches the peer, and does not fall back to another.
std::string ip_interface(std::string address) {
  const std::vector<std::string> allowed = bootstrap::local_addresses();
  if (address.empty() || (settings::read(settings::interface) && std::ranges::count(allowed, address) == 0)) {
    address = allowed.empty() ? "127.0.0.1" : allowed.front();
  }
  ifaddrs* first = nullptr;
  checked(getifaddrs(&first), "list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    std::array<char, NI_MAXHOST> text{};
    if (entry->ifa_addr == nullptr) continue;
    getnameinfo(entry->ifa_addr, sizeof(sockaddr_storage), text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
    if (address == text.data()) return entry->ifa_name;
  }
  throw Error(fmt::format("no interface of this host has the address {} any more", address));
}

}  // namespace

void require(Backend transport) {
  if (transport == Backend::mpi) {
    mpi();
  } else {
    ucx();
  }
}

std::unique_ptr<Transport> open_transport(Backend transport, const TransportOptions& options) {
  if (transport == Backend::mpi) return mpi().open(options.timeout);
  std::vector<std::string> devices = rdma_ports();
  devices.push_back(ip_interface(options.reachable_at));
  return ucx().open({std::move(devices), options.job_ranks, options.host_ranks});
}

bool has_rdma() {
  if (rdma_ports().empty()) return false;
  try {
    ucx().load(true);
    return true;
  } catch (const InvalidArgument&) {
    return false;
  }
}

}  // namespace colligo::transport
