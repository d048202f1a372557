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

namespace colligo::net {
namespace {

using namespace std::chrono_literals;

using rendezvous::Call;

constexpr std::size_t max_early = 4096;
constexpr std::size_t max_closed = 256;
constexpr Duration head_start = 100ms;  // Of each address over the next, so that the better one wins if it works.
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
  constexpr std::string_view mapped = "::ffff:";  // How the listener sees IPv4.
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

/// Empty, with errno set, if it fails at once.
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

struct Switchboard::Attempt {
  Socket socket;
  std::string address;
  std::optional<Call> call{};  // Once the socket is connected.
  int error = 0;

  bool answered() const { return call && call->answered(); }

  Call::Outcome advance(const rendezvous::Terms& terms, const Introduction& introduction) {
    if (!call) {
      if (pollfd connected{socket.get(), POLLOUT, 0}; poll(&connected, 1, 0) <= 0) return Call::Outcome::pending;
      socklen_t size = sizeof error;
      getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
      // After a reset there may still be a word on why.
      if (error != 0 && error != ECONNRESET && error != EPIPE) return Call::Outcome::closed;
      call.emplace(socket.get(), terms,
                   std::string_view(reinterpret_cast<const char*>(&introduction), sizeof introduction));
    }
    const Call::Outcome outcome = call->advance();
    error = call->error();
    return outcome;
  }

  /// Whether the rank is there, but had no room.
  bool crowded_out(Call::Outcome outcome) const {
    const bool hung_up = outcome == Call::Outcome::closed && (error == 0 || error == ECONNRESET || error == EPIPE);
    return outcome == Call::Outcome::exhausted || (hung_up && answered());
  }
};

struct Switchboard::Dial {
  int rank;
  std::uint64_t key;
  std::weak_ptr<Desk> desk;
  bool persistent;
  rendezvous::Terms terms;
  std::list<std::string> untried;
  std::list<Attempt> attempts{};
  Deadline next_attempt{0s};
  int redials = 0;
  std::string failures{};

  /// While one attempt may be let in, no other is made, so that the rank never gets two connections.
  bool wants_attempt() const { return !untried.empty() && (attempts.empty() || !attempts.front().answered()); }

  void note_failure(const std::string& address, int port, const std::string& why) {
    failures += fmt::format("\n  {} port {}: {}", address, port, why);
  }
};

std::vector<Switchboard::Arrival> Switchboard::Desk::take() {
  const std::lock_guard lock(mutex_);
  chime_.hush();
  return std::exchange(arrivals_, {});
}

void Switchboard::Desk::put(Arrival arrival) {
  const std::lock_guard lock(mutex_);
  arrivals_.push_back(std::move(arrival));
  chime_.ring();
}

Switchboard::Switchboard(Setup setup) : setup_(std::move(setup)), listener_(listen_anywhere()) {
  sockaddr_in6 bound{};  // The port lies at the same place in both families.
  socklen_t length = sizeof bound;
  checked(getsockname(listener_.get(), reinterpret_cast<sockaddr*>(&bound), &length), "read the listening port");
  port_ = ntohs(bound.sin6_port);
  porch_ = std::make_unique<rendezvous::Porch<Socket>>(listener_.get(), terms_of(setup_.rank), [this] {
    return Socket([this] { return accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  });
  thread_ = start_thread("colligo-links", [this] { serve(); });
}

Switchboard::~Switchboard() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  chime_.ring();
  thread_.join();
}

rendezvous::Terms Switchboard::terms_of(int rank) const {
  return {fmt::format("rank {} of {}", rank, setup_.job), setup_.secret, rendezvous::Terms::Binding::address_and_port};
}

std::string Switchboard::reached_at() {
  const std::lock_guard lock(mutex_);
  return reached_at_;
}

void Switchboard::set_contacts(std::vector<Contact> contacts) {
  const std::lock_guard lock(mutex_);
  contacts_ = std::move(contacts);
}

std::shared_ptr<Switchboard::Desk> Switchboard::open(std::uint64_t key) {
  auto desk = std::make_shared<Desk>();
  const std::lock_guard lock(mutex_);
  std::erase_if(desks_, [this](const auto& entry) {
    const bool closed = entry.second.expired();
    if (closed) closed_.push_back(entry.first);
    return closed;
  });
  while (closed_.size() > max_closed) closed_.pop_front();
  desks_[key] = desk;
  early_.remove_if([&](auto& entry) {
    if (entry.first == key) deliver(desk, std::move(entry.second));
    return entry.first == key;
  });
  return desk;
}

void Switchboard::dial(int rank, std::uint64_t key, const std::shared_ptr<Desk>& desk, bool persistent) {
  const std::lock_guard lock(mutex_);
  const Contact& contact = contacts_[rank];
  std::list<std::string> addresses(contact.addresses.begin(), contact.addresses.end());
  if (contact.host == contacts_[setup_.rank].host) addresses.insert(addresses.begin(), {"127.0.0.1", "::1"});
  if (const auto route = routes_.find(contact.host); route != routes_.end()) {
    addresses.remove(route->second);
    addresses.push_front(route->second);
  }
  dials_.push_back({rank, key, desk, persistent, terms_of(rank), std::move(addresses)});
  chime_.ring();
}

void Switchboard::deliver(const std::weak_ptr<Desk>& desk, Arrival arrival) {
  if (arrival.socket) {
    arrival.socket.set(IPPROTO_TCP, TCP_NODELAY, 1);
    const bool known = arrival.rank >= 0 && arrival.rank < std::ssize(contacts_);
    if (reached_at_.empty() && known && contacts_[arrival.rank].host != contacts_[setup_.rank].host) {
      reached_at_ = own_address(arrival.socket);
    }
  }
  if (const auto open = desk.lock()) open->put(std::move(arrival));
}

void Switchboard::deliver(std::uint64_t key, Arrival arrival) {
  if (const auto entry = desks_.find(key); entry != desks_.end()) {
    deliver(entry->second, std::move(arrival));
  } else if (std::ranges::find(closed_, key) == closed_.end()) {
    if (early_.size() == max_early) early_.pop_front();
    early_.emplace_back(key, std::move(arrival));
  }
}

void Switchboard::serve() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    chime_.hush();
    admit_callers();
    dials_.remove_if([this](Dial& dial) { return dial.desk.expired() || pursue(dial); });

    Duration limit = std::min<Duration>(porch_->rest(), 1h);
    std::vector<pollfd> watched{{chime_.get(), POLLIN, 0}, {porch_->descriptor(), POLLIN, 0}};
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

void Switchboard::admit_callers() {
  for (auto& guest : porch_->attend()) {
    Introduction introduction{};
    guest.reception.note().copy(reinterpret_cast<char*>(&introduction), sizeof introduction);
    if (!guest.reception.admit()) continue;
    deliver(introduction.key, {static_cast<int>(introduction.rank), false, std::move(guest.socket), {}});
  }
}

/// Returns whether the dial is over, one way or the other.
bool Switchboard::pursue(Dial& dial) {
  const Contact& contact = contacts_[dial.rank];
  for (auto attempt = dial.attempts.begin(); attempt != dial.attempts.end();) {
    const Call::Outcome outcome = attempt->advance(dial.terms, {dial.key, setup_.rank});
    if (outcome == Call::Outcome::admitted) {
      routes_[contact.host] = attempt->address;
      deliver(dial.desk, {dial.rank, true, std::move(attempt->socket), {}});
      return true;
    }
    if (attempt->answered()) {
      dial.attempts.remove_if([&](const Attempt& other) {
        if (&other != &*attempt) dial.untried.push_back(other.address);
        return &other != &*attempt;
      });
    }
    if (outcome == Call::Outcome::pending) {
      ++attempt;
      continue;
    }
    const bool patient = dial.persistent && outcome == Call::Outcome::exhausted;
    if (attempt->crowded_out(outcome) && (patient || ++dial.redials * redial_pause < setup_.host_timeout)) {
      dial.untried.push_front(attempt->address);
      dial.next_attempt = Deadline(patient ? head_start : redial_pause);
    } else {
      const bool has_code = outcome == Call::Outcome::closed && attempt->error != 0;
      dial.note_failure(attempt->address, contact.port, has_code ? errno_text(attempt->error) : describe(outcome));
      dial.next_attempt = Deadline(0s);
    }
    attempt = dial.attempts.erase(attempt);
  }

  if (!start_attempts(dial)) {
    deliver(dial.desk, {dial.rank, true, {}, fmt::format(" {}; see ulimit -n", errno_text(EMFILE)), true});
    return true;
  }
  if (!dial.attempts.empty() || !dial.untried.empty()) return false;
  deliver(dial.desk, {dial.rank, true, {}, dial.failures.empty() ? " its host has no address" : dial.failures});
  return true;
}

/// Returns false if the dial must fail for lack of descriptors, which says nothing about the peer.
bool Switchboard::start_attempts(Dial& dial) {
  const int port = contacts_[dial.rank].port;
  while (dial.wants_attempt() && dial.next_attempt.passed()) {
    if (Socket socket = start_connecting(dial.untried.front(), port, setup_.host_timeout)) {
      dial.attempts.push_back({std::move(socket), dial.untried.front()});
      dial.next_attempt = Deadline(head_start);
    } else if (errno != EMFILE && errno != ENFILE) {
      dial.note_failure(dial.untried.front(), port, errno_text());
    } else if (porch_->make_room()) {
      continue;
    } else {
      dial.next_attempt = Deadline(head_start);
      return dial.persistent || !dial.attempts.empty() || !porch_->empty();
    }
    dial.untried.pop_front();
  }
  return true;
}

}  // namespace colligo::net
