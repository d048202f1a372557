#include "bootstrap/addresses.hpp"

#include <fmt/format.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <colligo/error.hpp>
#include <map>
#include <memory>
#include <set>

#include "util/descriptor.hpp"
#include "util/settings.hpp"

namespace colligo::bootstrap {
namespace {

constexpr std::size_t max_addresses = 16;

/// Ranks an interface, lowest first: high-speed fabrics, then ordinary interfaces, then container bridges. A bridge
/// often has the same address on every host.
int preference(std::string_view interface) {
  const auto is = [&](std::string_view prefix) { return interface.starts_with(prefix); };
  if (std::ranges::any_of(std::array{"ib", "hsn"}, is)) return 0;
  return std::ranges::any_of(std::array{"docker", "br-", "virbr", "cni", "podman"}, is) ? 2 : 1;
}

struct Assignment {
  std::string interface;
  std::string address;
  bool loopback;
};

std::vector<Assignment> assignments() {
  ifaddrs* first = nullptr;
  checked(getifaddrs(&first), "list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> all(first, freeifaddrs);
  std::vector<Assignment> found;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if ((family != AF_INET && family != AF_INET6) || (entry->ifa_flags & IFF_UP) == 0) continue;
    std::array<char, NI_MAXHOST> text{};
    getnameinfo(entry->ifa_addr, sizeof(sockaddr_storage), text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
    found.push_back({entry->ifa_name, text.data(), (entry->ifa_flags & IFF_LOOPBACK) != 0});
  }
  return found;
}

}  // namespace

bool is_local_address(const std::string& address) {
  return std::ranges::count(assignments(), address, &Assignment::address) > 0;
}

int interface_of(const std::string& address) {
  const std::vector<Assignment> all = assignments();
  const auto found = std::ranges::find(all, address, &Assignment::address);
  return found != all.end() ? static_cast<int>(if_nametoindex(found->interface.c_str())) : 0;
}

std::vector<std::string> local_addresses() {
  const auto wanted = settings::read(settings::interface);
  std::multimap<std::size_t, std::string> ranked;
  std::set<std::string> names;
  for (const auto& [interface, address, loopback] : assignments()) {
    if (address.starts_with("fe80:")) continue;
    names.insert(interface);
    if (wanted) {
      const std::size_t place = fmt::format(",{},", *wanted).find(fmt::format(",{},", interface));
      if (place != std::string::npos) ranked.emplace(place, address);
    } else if (!loopback) {
      ranked.emplace(preference(interface), address);
    }
  }
  if (wanted && ranked.empty()) {
    throw InvalidArgument(fmt::format("{}={:?} names no interface that is up and has an address; those are: {}",
                                      settings::interface, *wanted, fmt::join(names, ", ")));
  }
  std::vector<std::string> addresses;
  for (const auto& entry : ranked) {
    if (addresses.size() < max_addresses) addresses.push_back(entry.second);
  }
  return addresses;
}

}  // namespace colligo::bootstrap
