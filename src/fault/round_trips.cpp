// Reads the kernel's table of TCP connections through sock_diag(7), as `ss -ti` does.
#include "fault/round_trips.hpp"

#include <arpa/inet.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>

#include "util/descriptor.hpp"

namespace colligo::fault {
namespace {

using namespace std::chrono_literals;
using std::chrono::microseconds;
using std::chrono::milliseconds;

/// Copies a `T` from the start of `bytes`. What is missing is zero.
template <class T>
T read(std::string_view bytes) {
  T value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

std::string_view after(std::string_view bytes, std::size_t length) {
  return bytes.substr(std::min<std::size_t>(NLMSG_ALIGN(length), bytes.size()));
}

/// The kernel keeps its estimates when a connection falls idle, so only a direction that is in use counts.
Duration round_trip_of(const tcp_info& info) {
  const microseconds outbound(info.tcpi_retransmits > 0 ? info.tcpi_rto : info.tcpi_rtt);
  const bool sending = (info.tcpi_unacked > 0 || milliseconds(info.tcpi_last_data_sent) < outbound + 1s) &&
                       milliseconds(info.tcpi_last_ack_recv) < microseconds(info.tcpi_rtt) + 1s;
  const bool receiving = milliseconds(info.tcpi_last_data_recv) < 250ms;
  return std::max(sending ? outbound : 0us, receiving ? microseconds(info.tcpi_rcv_rtt) : 0us);
}

std::string peer_of(const inet_diag_msg& connection) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(connection.idiag_family, connection.id.idiag_dst, text.data(), text.size());
  const std::string_view address = text.data();
  constexpr std::string_view mapped = "::ffff:";  // The prefix of IPv4 addresses on a dual-stack socket.
  return std::string(address.starts_with(mapped) ? address.substr(mapped.size()) : address);
}

void add_connection(std::string_view message, std::map<std::string, Duration>& longest) {
  for (std::string_view rest = after(message, sizeof(inet_diag_msg)); rest.size() >= sizeof(nlattr);) {
    const auto attribute = read<nlattr>(rest);
    if (attribute.nla_type == INET_DIAG_INFO) {
      const Duration round_trip = round_trip_of(read<tcp_info>(after(rest, sizeof attribute)));
      if (round_trip == Duration::zero()) return;
      Duration& known = longest[peer_of(read<inet_diag_msg>(message))];
      known = std::max(known, round_trip);
    }
    rest = after(rest, std::max<std::size_t>(attribute.nla_len, sizeof attribute));
  }
}

void add_family(std::uint8_t family, std::map<std::string, Duration>& longest) {
  const Descriptor kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } const request{{sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | NLM_F_DUMP, 0, 0},
                  {family, IPPROTO_TCP, 1 << (INET_DIAG_INFO - 1), 0, 1 << TCP_ESTABLISHED, {}}};
  if (send(kernel.get(), &request, sizeof request, 0) < 0) return;

  for (std::string buffer(32 << 10, '\0');;) {
    const ssize_t count = recv(kernel.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (count <= 0) return;
    for (std::string_view rest(buffer.data(), count); !rest.empty();) {
      const auto header = read<nlmsghdr>(rest);
      if (header.nlmsg_type != SOCK_DIAG_BY_FAMILY) return;  // The end of the table, or an error.
      add_connection(after(rest.substr(0, header.nlmsg_len), sizeof header), longest);
      rest = after(rest, header.nlmsg_len);
    }
  }
}

}  // namespace

std::map<std::string, Duration> current_round_trips() {
  std::map<std::string, Duration> longest;
  add_family(AF_INET, longest);
  add_family(AF_INET6, longest);
  return longest;
}

}  // namespace colligo::fault
