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

/// Where a listener's callers wait until they have proved the secret. It holds few of them, so that strangers cannot
/// use up memory or descriptors, and makes room for new ones, so that they cannot keep anyone out. A real caller that
/// had to give way calls again. `Socket` owns a descriptor. One thread at a time.
template <class Socket>
class AuthAcceptor {
 public:
  struct PendingClient {
    Socket socket;
    ServerHandshake handshake;
    Deadline expiry{std::chrono::milliseconds(100)};
  };

  /// `accept` takes a connection from `listener`, or returns nothing and sets errno.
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

  /// `attend` is due when this is readable, or after `rest`.
  int descriptor() const { return poller_.get(); }
  Duration rest() const { return rest_; }

  /// Returns those that have proved the secret. They await their decisions, for which this must still exist.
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
      } else if (!let_in(proved)) {
        rest_ = std::chrono::milliseconds(2);
      }
    }
    return proved;
  }

  /// Frees a descriptor, if a caller has had its chance: first those that have not even knocked, and the oldest first.
  bool make_room() {
    auto client = std::ranges::find_if(clients_, [](const PendingClient& one) { return !one.handshake.sent_hello(); });
    if (client == clients_.end() && !clients_.empty() && clients_.front().expiry.passed()) client = clients_.begin();
    if (client == clients_.end()) return false;
    dismiss(client);
    return true;
  }

  bool empty() const { return clients_.empty(); }
  /// Whether a caller has been turned away because this process had no descriptor left.
  bool exhausted() const { return exhausted_; }

 private:
  using Place = typename std::list<PendingClient>::iterator;
  static constexpr int batch = 32;

  /// Returns false if the next caller has to wait.
  bool let_in(std::list<PendingClient>& proved) {
    if (clients_.size() >= room_ && !make_room()) return false;
    hold_spare();
    Socket socket = accept_();
    if (!socket && (errno == EMFILE || errno == ENFILE)) return clients_.empty() ? turn_away() : make_room();
    if (!socket) return errno == ECONNABORTED;
    const int fd = socket.get();
    clients_.push_back({std::move(socket), ServerHandshake(fd, handshake_config_)});
    watch(fd, EPOLLIN);
    hear(std::prev(clients_.end()), proved);
    return true;
  }

  /// Left in the kernel's queue, the caller would wait for ever and never learn why.
  bool turn_away() {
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
    // Closing would do neither if a forked child had a copy.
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
