// What the kernel knows of a TCP connection, and the socket options that striping needs.
#pragma once

#include <cstdint>
#include <optional>

#include "control/socket.hpp"

namespace colligo::transport {

struct TcpState {
  std::uint64_t acknowledged = 0;  ///< Bytes, since the connection began.
  /// How long the connection has had bytes to deliver, less the time in which the receiver had no room for them.
  Duration busy{};
  std::size_t backlog = 0;  ///< Bytes that were written and are not acknowledged.
  Duration shortest_round_trip{};
  /// While a retransmission or several probes are unanswered: the time since the other host's last answer.
  std::optional<Duration> silence;
};

/// Empty unless the connection is open in both directions, and the kernel is Linux 4.10 or later.
std::optional<TcpState> tcp_state(const control::Socket& socket);

/// Has the kernel end the connection once it is idle and the other host has been silent for about `limit`. Unlike with
/// `Socket::expect_answers`, a receiver that does not read never ends it.
void probe_when_idle(const control::Socket& socket, Duration limit);

/// Sends any acknowledgement that the kernel is delaying.
void acknowledge_now(const control::Socket& socket);

}  // namespace colligo::transport
