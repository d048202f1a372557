#include "transport/tcp/tcp_state.hpp"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <cstddef>

namespace colligo::transport {

using namespace std::chrono_literals;

std::optional<TcpState> tcp_state(const control::Socket& socket) {
  constexpr int established = 1;  // TCP_ESTABLISHED, which <linux/tcp.h> lacks.
  tcp_info info{};
  socklen_t length = sizeof info;
  int backlog = 0;
  if (getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &length) < 0 || info.tcpi_state != established ||
      length <= offsetof(tcp_info, tcpi_rwnd_limited) || ioctl(socket.get(), SIOCOUTQ, &backlog) < 0) {
    return std::nullopt;
  }
  TcpState state{info.tcpi_bytes_acked, std::chrono::microseconds(info.tcpi_busy_time - info.tcpi_rwnd_limited),
                 static_cast<std::size_t>(backlog), std::chrono::microseconds(info.tcpi_min_rtt), std::nullopt};
  if (info.tcpi_retransmits > 0 || info.tcpi_probes > 1)
    state.silence = std::chrono::milliseconds(info.tcpi_last_ack_recv);
  return state;
}

void probe_when_idle(const control::Socket& socket, Duration limit) {
  constexpr int probes = 8;
  const auto interval = static_cast<int>(std::clamp<Duration>(limit / probes, 1s, 1h) / 1s);
  socket.set(IPPROTO_TCP, TCP_KEEPIDLE, interval);
  socket.set(IPPROTO_TCP, TCP_KEEPINTVL, interval);
  socket.set(IPPROTO_TCP, TCP_KEEPCNT, probes);
  socket.set(SOL_SOCKET, SO_KEEPALIVE, 1);
}

void acknowledge_now(const control::Socket& socket) { socket.set(IPPROTO_TCP, TCP_QUICKACK, 1); }

}  // namespace colligo::transport
