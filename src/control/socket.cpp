#include "control/socket.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <vector>

namespace colligo::control {
namespace {

using namespace std::chrono_literals;

struct OpenSockets {
  std::mutex mutex;  // Held across a fork, so that the child's list is exact.
  std::vector<bool> open;
};

OpenSockets& open_sockets() {
  static OpenSockets* const sockets = [] {
    const auto close_all = [] {
      std::vector<bool>& open = open_sockets().open;
      for (std::size_t fd = 0; fd < open.size(); ++fd) {
        if (open[fd]) close(static_cast<int>(fd));
      }
      open.clear();
      open_sockets().mutex.unlock();
    };
    pthread_atfork([] { open_sockets().mutex.lock(); }, [] { open_sockets().mutex.unlock(); }, close_all);
    return new OpenSockets;  // Never destroyed: threads may use it while the process exits.
  }();
  return *sockets;
}

/// All zero if `fd` is not a TCP socket.
tcp_info tcp_info_of(int fd) {
  tcp_info info{};
  socklen_t length = sizeof info;
  getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &length);
  return info;
}

}  // namespace

Socket::Socket(const std::function<Descriptor()>& open) {
  OpenSockets& sockets = open_sockets();
  const std::lock_guard lock(sockets.mutex);
  fd_ = open();
  if (!fd_) return;
  sockets.open.resize(std::max<std::size_t>(sockets.open.size(), get() + 1));
  sockets.open[get()] = true;
}

Socket::~Socket() {
  if (!fd_) return;
  const std::lock_guard lock(open_sockets().mutex);
  open_sockets().open[get()] = false;
  fd_ = {};
}

void Socket::use_tls(std::unique_ptr<TlsStream> tls) {
  tls_ = std::move(tls);
  if (tls_) tls_->enable_read_ahead();
}

ssize_t Socket::send(ConstBytes head, ConstBytes body) {
  if (tls_) return tls_->send(head, body);
  std::array<iovec, 2> parts{
      {{const_cast<std::byte*>(head.data()), head.size()}, {const_cast<std::byte*>(body.data()), body.size()}}};
  const msghdr message{nullptr, 0, parts.data(), parts.size(), nullptr, 0, 0};
  return sendmsg(get(), &message, MSG_NOSIGNAL | MSG_DONTWAIT);
}

ssize_t Socket::recv(Bytes into) {
  return tls_ ? tls_->recv(into) : ::recv(get(), into.data(), into.size(), MSG_DONTWAIT);
}

void Socket::set(int level, int option, int value) const { setsockopt(get(), level, option, &value, sizeof value); }

void Socket::expect_answers(Duration limit) const {
  const auto silence = std::clamp<Duration>(limit - probe_margin, 1s, 24h);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(silence / 1ms));
  set(IPPROTO_TCP, TCP_KEEPIDLE, 1);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
}

Duration Socket::silence() const { return std::chrono::milliseconds(tcp_info_of(get()).tcpi_last_ack_recv); }

bool Socket::has_missed_probes() const { return silence() > 1900ms; }

bool Socket::is_losing_packets() const {
  const tcp_info info = tcp_info_of(get());
  return info.tcpi_state == TCP_SYN_SENT || info.tcpi_retransmits > 0 || has_missed_probes();
}

void Socket::extend_timeout() const {
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, 0);
  set(SOL_SOCKET, SO_KEEPALIVE, 0);
}

std::size_t connection_quota() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<rlim_t>(limit.rlim_cur / 16, 4, 256);
}

}  // namespace colligo::control
