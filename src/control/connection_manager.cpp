#include "control/connection_manager.hpp"

#include <fmt/core.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "control/auth_acceptor.hpp"
#include "util/deadline.hpp"
#include "util/process.hpp"

namespace colligo::control {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_early = 4096;
constexpr std::size_t max_closed = 256;
// The delay before the next address is tried as well, so that the preferred address wins if it works.
constexpr Duration head_start = 100ms;
constexpr Duration redial_pause = 10ms;

struct Introduction {
  std::uint64_t key;
  std::int64_t rank;
};

std::string errno_text(int code = errno) { return std::generic_category().message(code); }

std::string own_address(const Socket& socket) {
  sockaddr_storage own{};
  socklen_t length = sizeof own;
  std::array<char, NI_MAXHOST> text{};
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&own), &length);
  getnameinfo(reinterpret_cast<sockaddr*>(&own), length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  const std::string_view address = text.data();
  constexpr std::string_view mapped = "::ffff:";  // The prefix of IPv4 addresses on a dual-stack socket.
  return std::string(address.starts_with(mapped) ? address.substr(mapped.size()) : address);
}

Socket listen_anywhere() {
  Socket listener = Socket::stream(AF_INET6);
  if (listener) {
    listener.set(IPPROTO_IPV6, IPV6_V6ONLY, 0);
  } else {
    listener = Socket::stream(AF_INET);
  }
  checked(listener.get(), "open a TCP socket");
  checked(listen(listener.get(), SOMAXCONN), "listen for other hosts");  // Unbound, so on any address and a free port.
  return listener;
}

/// Starts a non-blocking connect. Returns an empty socket, with errno set, if it fails at once.
Socket start_connecting(const std::string& address, int port, Duration limit) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  addrinfo* found = nullptr;
  errno = EINVAL;
  if (getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) return {};
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> place(found, freeaddrinfo);
  Socket socket = Socket::stream(place->ai_family);
  if (!socket) return {};
  socket.expect_answers(limit);
  if (connect(socket.get(), place->ai_addr, place->ai_addrlen) == 0 || errno == EINPROGRESS) return socket;
  const int error = errno;
  socket = {};
  errno = error;
  return {};
}

}  // namespace

struct ConnectionManager::Attempt {
  Socket socket;
  std::string address;
  std::optional<ClientHandshake> call{};  // Once the socket is connected.
  int error = 0;

  bool answered() const { return call && call->answered(); }

  ClientHandshake::Outcome advance(const HandshakeConfig& handshake_config, const Introduction& introduction) {
    if (!call) {
      if (pollfd connected{socket.get(), POLLOUT, 0}; poll(&connected, 1, 0) <= 0)
        return ClientHandshake::Outcome::pending;
      socklen_t size = sizeof error;
      getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
      // Reads on after a reset, because the server may have sent its reason before closing.
      if (error != 0 && error != ECONNRESET && error != EPIPE) return ClientHandshake::Outcome::closed;
      call.emplace(socket.get(), handshake_config,
                   std::string_view(reinterpret_cast<const char*>(&introduction), sizeof introduction));
    }
    const ClientHandshake::Outcome outcome = call->advance();
    error = call->error();
    return outcome;
  }

  /// Whether the right rank was reached, but it evicted this connection or had no descriptor for it. A retry may
  /// succeed.
  bool crowded_out(ClientHandshake::Outcome outcome) const {
    const bool hung_up =
        outcome == ClientHandshake::Outcome::closed && (error == 0 || error == ECONNRESET || error == EPIPE);
    return outcome == ClientHandshake::Outcome::exhausted || (hung_up && answered());
  }
};

struct ConnectionManager::Dial {
  int rank;
  std::uint64_t key;
  std::weak_ptr<AcceptQueue> accept_queue;
  bool persistent;
  HandshakeConfig handshake_config;
  std::list<std::string> untried;
  std::list<Attempt> attempts{};
  Deadline next_attempt{0s};
  int redials = 0;
  bool timed_out = false;
  std::string failures{};

  /// Whether to try another address. None is tried once an attempt has answered the server's challenge and so may be
  /// admitted, or else the rank could get two connections.
  bool wants_attempt() const { return !untried.empty() && (attempts.empty() || !attempts.front().answered()); }

  void note_failure(const std::string& address, int port, const std::string& why) {
    failures += fmt::format("\n  {} port {}: {}", address, port, why);
  }
};

std::vector<ConnectionManager::Arrival> ConnectionManager::AcceptQueue::take() {
  const std::lock_guard lock(mutex_);
  event_fd_.clear();
  return std::exchange(arrivals_, {});
}

void ConnectionManager::AcceptQueue::put(Arrival arrival) {
  const std::lock_guard lock(mutex_);
  arrivals_.push_back(std::move(arrival));
  event_fd_.notify();
}

ConnectionManager::ConnectionManager(Setup setup) : setup_(std::move(setup)), listener_(listen_anywhere()) {
  sockaddr_in6 bound{};  // The port has the same offset in sockaddr_in and sockaddr_in6.
  socklen_t length = sizeof bound;
  checked(getsockname(listener_.get(), reinterpret_cast<sockaddr*>(&bound), &length), "read the listening port");
  port_ = ntohs(bound.sin6_port);
  auth_acceptor_ = std::make_unique<AuthAcceptor<Socket>>(listener_.get(), handshake_config_of(setup_.rank), [this] {
    return Socket([this] { return accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  });
  thread_ = start_thread("colligo-links", [this] { serve(); });
}

ConnectionManager::~ConnectionManager() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  event_fd_.notify();
  thread_.join();
}

HandshakeConfig ConnectionManager::handshake_config_of(int rank) const {
  return {fmt::format("rank {} of {}", rank, setup_.job), setup_.secret, HandshakeConfig::Binding::address_and_port};
}

std::string ConnectionManager::reached_at() {
  const std::lock_guard lock(mutex_);
  return reached_at_;
}

void ConnectionManager::set_peer_addresses(std::vector<PeerAddress> peer_addresses) {
  const std::lock_guard lock(mutex_);
  peer_addresses_ = std::move(peer_addresses);
}

std::shared_ptr<ConnectionManager::AcceptQueue> ConnectionManager::open(std::uint64_t key) {
  auto accept_queue = std::make_shared<AcceptQueue>();
  const std::lock_guard lock(mutex_);
  std::erase_if(accept_queues_, [this](const auto& entry) {
    const bool closed = entry.second.expired();
    if (closed) closed_.push_back(entry.first);
    return closed;
  });
  while (closed_.size() > max_closed) closed_.pop_front();
  accept_queues_[key] = accept_queue;
  early_.remove_if([&](auto& entry) {
    if (entry.first == key) deliver(accept_queue, std::move(entry.second));
    return entry.first == key;
  });
  return accept_queue;
}

void ConnectionManager::dial(int rank, std::uint64_t key, const std::shared_ptr<AcceptQueue>& accept_queue,
                             bool persistent) {
  const std::lock_guard lock(mutex_);
  const PeerAddress& peer_address = peer_addresses_[rank];
  std::list<std::string> addresses(peer_address.addresses.begin(), peer_address.addresses.end());
  if (peer_address.host == peer_addresses_[setup_.rank].host) addresses.insert(addresses.begin(), {"127.0.0.1", "::1"});
  if (const auto route = routes_.find(peer_address.host); route != routes_.end()) {
    addresses.remove(route->second);
    addresses.push_front(route->second);
  }
  dials_.push_back({rank, key, accept_queue, persistent, handshake_config_of(rank), std::move(addresses)});
  event_fd_.notify();
}

bool ConnectionManager::has_arrivals(AcceptQueue& accept_queue) {
  // `serve` holds `mutex_` from welcoming a caller until it has delivered the connection.
  const std::lock_guard lock(mutex_);
  const std::lock_guard queue_lock(accept_queue.mutex_);
  return !accept_queue.arrivals_.empty();
}

void ConnectionManager::deliver(const std::weak_ptr<AcceptQueue>& accept_queue, Arrival arrival) {
  if (arrival.socket) {
    arrival.socket.set(IPPROTO_TCP, TCP_NODELAY, 1);
    const bool known = arrival.rank >= 0 && arrival.rank < std::ssize(peer_addresses_);
    if (reached_at_.empty() && known && peer_addresses_[arrival.rank].host != peer_addresses_[setup_.rank].host) {
      reached_at_ = own_address(arrival.socket);
    }
  }
  if (const auto open = accept_queue.lock()) open->put(std::move(arrival));
}

void ConnectionManager::deliver(std::uint64_t key, Arrival arrival) {
  if (const auto entry = accept_queues_.find(key); entry != accept_queues_.end()) {
    deliver(entry->second, std::move(arrival));
  } else if (std::ranges::find(closed_, key) == closed_.end()) {
    if (early_.size() == max_early) early_.pop_front();
    early_.emplace_back(key, std::move(arrival));
  }
}

void ConnectionManager::serve() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    event_fd_.clear();
    admit_callers();
    dials_.remove_if([this](Dial& dial) { return dial.accept_queue.expired() || poll_once(dial); });

    Duration limit = std::min<Duration>(auth_acceptor_->rest(), 1h);
    std::vector<pollfd> watched{{event_fd_.get(), POLLIN, 0}, {auth_acceptor_->descriptor(), POLLIN, 0}};
    for (const Dial& dial : dials_) {
      for (const Attempt& attempt : dial.attempts) {
        watched.push_back({attempt.socket.get(), static_cast<short>(attempt.call ? POLLIN : POLLOUT), 0});
      }
      if (dial.wants_attempt()) limit = std::min(limit, dial.next_attempt.left());
    }
    lock.unlock();
    sleep_on(watched, limit);
    lock.lock();
  }
}

void ConnectionManager::admit_callers() {
  for (auto& client : auth_acceptor_->attend()) {
    Introduction introduction{};
    client.handshake.note().copy(reinterpret_cast<char*>(&introduction), sizeof introduction);
    if (!client.handshake.admit()) continue;
    deliver(introduction.key, {static_cast<int>(introduction.rank), false, std::move(client.socket), {}});
  }
}

/// Advances the attempts of `dial`, and starts new ones. Returns true once it has delivered a connection or a failure.
bool ConnectionManager::poll_once(Dial& dial) {
  const PeerAddress& peer_address = peer_addresses_[dial.rank];
  for (auto attempt = dial.attempts.begin(); attempt != dial.attempts.end();) {
    const ClientHandshake::Outcome outcome = attempt->advance(dial.handshake_config, {dial.key, setup_.rank});
    if (outcome == ClientHandshake::Outcome::admitted) {
      routes_[peer_address.host] = attempt->address;
      deliver(dial.accept_queue, {dial.rank, true, std::move(attempt->socket), {}});
      return true;
    }
    if (attempt->answered()) {
      dial.attempts.remove_if([&](const Attempt& other) {
        if (&other != &*attempt) dial.untried.push_back(other.address);
        return &other != &*attempt;
      });
    }
    if (outcome == ClientHandshake::Outcome::pending) {
      ++attempt;
      continue;
    }
    const bool patient = dial.persistent && outcome == ClientHandshake::Outcome::exhausted;
    // An outage that the heartbeat's connections survive can outlast a connect, whose retransmissions are further
    // apart. So an address that has worked gets a second attempt, and the heartbeat decides whether the host is lost.
    const auto route = routes_.find(peer_address.host);
    const bool outage = attempt->error == ETIMEDOUT && !dial.persistent && route != routes_.end() &&
                        route->second == attempt->address && !std::exchange(dial.timed_out, true);
    if (outage || (attempt->crowded_out(outcome) && (patient || ++dial.redials * redial_pause < setup_.host_timeout))) {
      dial.untried.push_front(attempt->address);
      dial.next_attempt = Deadline(patient ? head_start : redial_pause);
    } else {
      const bool has_code = outcome == ClientHandshake::Outcome::closed && attempt->error != 0;
      dial.note_failure(attempt->address, peer_address.port, has_code ? errno_text(attempt->error) : describe(outcome));
      dial.next_attempt = Deadline(0s);
    }
    attempt = dial.attempts.erase(attempt);
  }

  if (!start_attempts(dial)) {
    deliver(dial.accept_queue, {dial.rank, true, {}, fmt::format(" {}; see ulimit -n", errno_text(EMFILE)), true});
    return true;
  }
  if (!dial.attempts.empty() || !dial.untried.empty()) return false;
  deliver(dial.accept_queue, {dial.rank, true, {}, dial.failures.empty() ? " its host has no address" : dial.failures});
  return true;
}

/// Starts connecting to the untried addresses that are due. Returns false if `dial` must fail because this process is
/// out of descriptors, which is not the peer's fault.
bool ConnectionManager::start_attempts(Dial& dial) {
  const int port = peer_addresses_[dial.rank].port;
  while (dial.wants_attempt() && dial.next_attempt.passed()) {
    if (Socket socket = start_connecting(dial.untried.front(), port, setup_.host_timeout)) {
      dial.attempts.push_back({std::move(socket), dial.untried.front()});
      dial.next_attempt = Deadline(head_start);
    } else if (errno != EMFILE && errno != ENFILE) {
      dial.note_failure(dial.untried.front(), port, errno_text());
    } else if (auth_acceptor_->make_room()) {
      continue;
    } else {
      dial.next_attempt = Deadline(head_start);
      return dial.persistent || !dial.attempts.empty() || !auth_acceptor_->empty();
    }
    dial.untried.pop_front();
  }
  return true;
}

}  // namespace colligo::control
