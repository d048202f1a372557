#include "bootstrap/cards.hpp"

#include <arpa/inet.h>
#include <linux/rtnetlink.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <optional>
#include <set>

#include "bootstrap/addresses.hpp"
#include "util/bytes.hpp"

namespace colligo::bootstrap {
namespace {

struct NextHop {
  int card = 0;         ///< The index of the interface.
  bool on_link = true;  ///< Whether the destination is reached without a gateway.
};

template <class T>
void append_struct(std::string& message, const T& value) {
  message.append(reinterpret_cast<const char*>(&value), sizeof value);
}

/// Returns the next `T` of `bytes` without consuming it. What is missing reads as zeros.
template <class T>
T peek_struct(std::string_view bytes) {
  T value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

/// Asks the kernel, as `ip route get TO from FROM` does. Empty if there is no route, or if `to` is this host.
std::optional<NextHop> next_hop(const Descriptor& netlink, const std::string& from, const std::string& to) {
  const bool ipv6 = to.find(':') != std::string::npos;
  const std::uint8_t family = ipv6 ? AF_INET6 : AF_INET;
  const std::uint8_t bits = ipv6 ? 128 : 32;
  std::string body;
  append_struct(body, rtmsg{family, bits, bits, 0, 0, 0, 0, 0, 0});
  for (const auto& [type, text] : {std::pair(RTA_SRC, from), std::pair(RTA_DST, to)}) {
    std::array<char, sizeof(in6_addr)> address{};
    if (inet_pton(family, text.c_str(), address.data()) != 1) return std::nullopt;
    append_struct(body, rtattr{static_cast<std::uint16_t>(RTA_LENGTH(bits / 8)), static_cast<std::uint16_t>(type)});
    body.append(address.data(), bits / 8);
  }
  std::string request;
  append_struct(request,
                nlmsghdr{static_cast<std::uint32_t>(NLMSG_LENGTH(body.size())), RTM_GETROUTE, NLM_F_REQUEST, 0, 0});
  request += body;

  // The kernel has queued its answer by the time that `send` returns.
  std::array<char, 1024> buffer{};
  if (send(netlink.get(), request.data(), request.size(), 0) < 0) return std::nullopt;
  std::string_view answer(buffer.data(), std::max<ssize_t>(recv(netlink.get(), buffer.data(), buffer.size(), 0), 0));
  const auto skip = [&](std::size_t bytes) { answer.remove_prefix(std::min(round_up(bytes, 4), answer.size())); };
  if (peek_struct<nlmsghdr>(answer).nlmsg_type != RTM_NEWROUTE) return std::nullopt;
  skip(sizeof(nlmsghdr));
  if (peek_struct<rtmsg>(answer).rtm_type != RTN_UNICAST) return std::nullopt;
  NextHop hop;
  for (skip(sizeof(rtmsg)); answer.size() >= sizeof(rtattr);) {
    const auto [length, type] = peek_struct<rtattr>(answer);
    if (type == RTA_OIF) hop.card = peek_struct<int>(answer.substr(sizeof(rtattr)));
    if (type == RTA_GATEWAY) hop.on_link = false;
    skip(std::max<std::size_t>(length, sizeof(rtattr)));
  }
  return hop;
}

}  // namespace

std::vector<control::PathAddresses> further_paths(const control::PathAddresses& first,
                                                  std::vector<std::string> peer_addresses) {
  // A new descriptor has the lowest free number, so at least that many are in use.
  const Descriptor netlink(socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE));
  rlimit limit{};
  if (!netlink || getrlimit(RLIMIT_NOFILE, &limit) < 0 || static_cast<rlim_t>(netlink.get()) > limit.rlim_cur / 2)
    return {};
  const std::optional<NextHop> taken = next_hop(netlink, first.local, first.remote.front());
  if (!taken) return {};

  std::set<int> used{taken->card};
  std::erase(peer_addresses, first.remote.front());
  std::vector<control::PathAddresses> paths;
  const std::vector<std::string> sources = local_addresses();
  // A card that has a peer's address on its own link gets it before one that would reach it through a gateway.
  for (const bool on_link : {true, false}) {
    for (const std::string& source : sources) {
      const int card = interface_of(source);
      if (used.contains(card)) continue;
      control::PathAddresses path{source, peer_addresses};
      std::erase_if(path.remote, [&](const std::string& address) {
        const std::optional<NextHop> hop = next_hop(netlink, source, address);
        return !hop || hop->card != card || hop->on_link != on_link;
      });
      if (path.remote.empty()) continue;
      used.insert(card);
      std::erase(peer_addresses, path.remote.front());
      paths.push_back(std::move(path));
    }
  }
  return paths;
}

}  // namespace colligo::bootstrap
