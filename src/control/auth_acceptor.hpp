#pragma once

#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <functional>
#include <list>
#include <optional>

#include "control/handshake.hpp"
#include "util/deadline.hpp"
#include "util/descriptor.hpp"

namespace colligo::control {

/// Accepts connections on a listener, and holds them until they have passed the handshake. The number of pending
/// clients is bounded, so that unauthenticated ones cannot use up memory or descriptors. At the bound, an old client is
/// evicted for a new one, so that they cannot lock others out either. A genuine client that is evicted reconnects.
///
/// `Socket` is a type that owns a descriptor. Not thread-safe.
template <class Socket>
class AuthAcceptor {
 public:
  struct PendingClient {
    Socket socket;
    ServerHandshake handshake;
    Deadline expiry{std::chrono::milliseconds(100)};
  };

  /// `accept` accepts a connection on `listener`, or returns an empty socket and sets errno.
  AuthAcceptor(int listener, HandshakeConfig handshake_config, std::function<Socket()> accept)
      : listener_(listener), handshake_config_(std::move(handshake_config)), accept_(std::move(accept)) {
    watch(listener_, EPOLLIN | EPOLLET);
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    room_ = std::clamp<rlim_t>(limit.rlim_cur / 16, 4, 256);
    hold_spare();
  }
  AuthAcceptor(const AuthAcceptor&) = delete;
  AuthAcceptor& operator=(const AuthAcceptor&) = delete;
  ~AuthAcceptor() {
    while (!clients_.empty()) dismiss(clients_.begin());
  }

  /// Call `attend` when `descriptor()` is readable, or after `rest()` at the latest.
  int descriptor() const { return poller_.get(); }
  Duration rest() const { return rest_; }

  /// Accepts new connections and advances the pending handshakes, without blocking. Returns the clients that have
  /// proved the secret. The caller must `admit` or `put_off` each while this acceptor exists, as their handshakes refer
  /// to its configuration.
  std::list<PendingClient> attend() {
    std::list<PendingClient> proved;
    std::array<epoll_event, batch> events;
    const int count = epoll_wait(poller_.get(), events.data(), events.size(), 0);
    for (int i = 0; i < count; ++i) {
      const auto client =
          std::ranges::find(clients_, int{events[i].data.fd}, [](PendingClient& one) { return one.socket.get(); });
      if (client != clients_.end()) hear(client, proved);
    }
    rest_ = Duration::zero();
    for (int round = 0; round < batch && rest_ == Duration::zero(); ++round) {
      if (pollfd queue{listener_, POLLIN, 0}; poll(&queue, 1, 0) == 0) {
        rest_ = Duration::max();
      } else if (!admit_peer(proved)) {
        rest_ = std::chrono::milliseconds(2);
      }
    }
    return proved;
  }

  /// Evicts one pending client to free a descriptor: the oldest that has sent no hello, or else the oldest of all if
  /// its `expiry` has passed. Returns false if there is no such client.
  bool make_room() {
    auto client = std::ranges::find_if(clients_, [](const PendingClient& one) { return !one.handshake.sent_hello(); });
    if (client == clients_.end() && !clients_.empty() && clients_.front().expiry.passed()) client = clients_.begin();
    if (client == clients_.end()) return false;
    dismiss(client);
    return true;
  }

  bool empty() const { return clients_.empty(); }
  /// Whether a client has been rejected because this process had no descriptor left.
  bool exhausted() const { return exhausted_; }

 private:
  using Place = typename std::list<PendingClient>::iterator;
  static constexpr int batch = 32;

  /// Accepts one connection and starts its handshake. Returns false if accepting should pause.
  bool admit_peer(std::list<PendingClient>& proved) {
    if (clients_.size() >= room_ && !make_room()) return false;
    hold_spare();
    Socket socket = accept_();
    if (!socket && (errno == EMFILE || errno == ENFILE)) return clients_.empty() ? reject() : make_room();
    if (!socket) return errno == ECONNABORTED;
    const int fd = socket.get();
    clients_.push_back({std::move(socket), ServerHandshake(fd, handshake_config_)});
    watch(fd, EPOLLIN);
    hear(std::prev(clients_.end()), proved);
    return true;
  }

  /// With no descriptor left, closes `spare_` to accept one client, tells it so and disconnects it. Left in the listen
  /// backlog, the client would wait for ever and never learn why.
  bool reject() {
    exhausted_ = true;
    spare_ = {};
    if (const Socket socket = accept_()) ServerHandshake::report_exhaustion(socket.get());
    hold_spare();
    return false;
  }

  void hold_spare() {
    if (!spare_) spare_ = Descriptor(fcntl(poller_.get(), F_DUPFD_CLOEXEC, 0));
  }

  void hear(Place client, std::list<PendingClient>& proved) {
    const ServerHandshake::Outcome outcome = client->handshake.advance();
    if (outcome == ServerHandshake::Outcome::failed) dismiss(client);
    if (outcome != ServerHandshake::Outcome::proved) return;
    epoll_ctl(poller_.get(), EPOLL_CTL_DEL, client->socket.get(), nullptr);
    proved.splice(proved.end(), clients_, client);
  }

  void dismiss(Place client) {
    // Deregisters and shuts down explicitly: closing would do neither if a forked child had a copy of the socket.
    epoll_ctl(poller_.get(), EPOLL_CTL_DEL, client->socket.get(), nullptr);
    shutdown(client->socket.get(), SHUT_RDWR);
    clients_.erase(client);
  }

  void watch(int fd, std::uint32_t events) {
    epoll_event event{events, {.fd = fd}};
    epoll_ctl(poller_.get(), EPOLL_CTL_ADD, fd, &event);
  }

  int listener_;
  HandshakeConfig handshake_config_;
  std::function<Socket()> accept_;
  Descriptor poller_{checked(epoll_create1(EPOLL_CLOEXEC), "create a poller")};
  Descriptor spare_;
  std::size_t room_ = 0;
  std::list<PendingClient> clients_;
  Duration rest_ = Duration::zero();
  bool exhausted_ = false;
};

}  // namespace colligo::control
