#include "net/switchboard.hpp"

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

#include "base/deadline.hpp"
#include "base/process.hpp"

namespace colligo::net {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_callers = 256;  // In mid-handshake. Beyond that, one that has been silent makes room.
constexpr Duration caller_patience = 2s;
constexpr std::size_t max_early = 4096;
constexpr std::size_t max_closed = 256;
constexpr Duration head_start = 100ms;  // Of each address over the next, so that the better one wins if it works.
constexpr std::string_view welcome = "!";

struct Introduction {
  std::uint64_t key;
  std::int64_t rank;
};

std::string greeting(const std::string& job, int rank) { return fmt::format("colligo {} {:10}\n", job, rank); }

std::string errno_text() { return std::generic_category().message(errno); }

/// Handshakes are far shorter than any socket's buffer.
bool say(const Socket& socket, std::string_view words) {
  return send(socket.get(), words.data(), words.size(), MSG_NOSIGNAL) == std::ssize(words);
}

/// Takes the same time wherever the two differ.
bool same_secret(std::string_view a, std::string_view b) {
  int difference = a.size() == b.size() ? 0 : 1;
  for (std::size_t i = 0; i < std::min(a.size(), b.size()); ++i) difference |= a[i] ^ b[i];
  return difference == 0;
}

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

struct Switchboard::Handshake {
  Socket socket;
  std::string address{};
  std::string heard{};
  Deadline patience{caller_patience};

  /// Reads until `length` bytes have been heard, and never further. Returns what went wrong, if anything did.
  std::string listen_for(std::size_t length) {
    std::string more(length - heard.size(), '\0');
    const ssize_t count = recv(socket.get(), more.data(), more.size(), 0);
    if (count > 0) heard.append(more, 0, count);
    if (count == 0) return "closed by the other end";
    return count < 0 && errno != EAGAIN ? errno_text() : "";
  }
};

struct Switchboard::Dial {
  int rank;
  std::uint64_t key;
  std::weak_ptr<Desk> desk;
  bool persistent;
  std::list<std::string> untried;
  std::list<Handshake> attempts{};
  Deadline next_attempt{0s};
  bool introduced = false;
  std::string failures{};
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
  dials_.push_back({rank, key, desk, persistent, std::move(addresses)});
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
    const bool accepting = accept_callers();
    callers_.remove_if([this](Handshake& caller) { return greet(caller); });
    dials_.remove_if([this](Dial& dial) { return dial.desk.expired() || pursue(dial); });

    Duration limit = accepting ? Duration(1h) : 10ms;
    std::vector<pollfd> watched{{chime_.get(), POLLIN, 0}, {accepting ? listener_.get() : -1, POLLIN, 0}};
    for (const Handshake& caller : callers_) watched.push_back({caller.socket.get(), POLLIN, 0});
    for (const Dial& dial : dials_) {
      for (const Handshake& attempt : dial.attempts) watched.push_back({attempt.socket.get(), POLLIN, 0});
      if (!dial.untried.empty()) limit = std::min(limit, dial.next_attempt.left());
    }
    lock.unlock();
    sleep_on(watched, limit);
    lock.lock();
  }
}

/// Returns false if there is no room for more just now.
bool Switchboard::accept_callers() {
  for (std::size_t accepted = 0; accepted < max_callers; ++accepted) {
    if (callers_.size() == max_callers && !callers_.front().patience.passed()) return false;
    Socket socket([this] { return accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
    if (!socket) return errno == EAGAIN;
    if (callers_.size() == max_callers) callers_.pop_front();
    if (say(socket, greeting(setup_.job, setup_.rank))) callers_.push_back({std::move(socket)});
  }
  return true;
}

/// Returns whether the handshake is over, one way or the other.
bool Switchboard::greet(Handshake& caller) {
  Introduction introduction{};
  const std::size_t length = sizeof introduction + setup_.secret.size();
  if (!caller.listen_for(length).empty()) return true;
  if (caller.heard.size() < length) return false;
  std::memcpy(&introduction, caller.heard.data(), sizeof introduction);
  if (same_secret(caller.heard.substr(sizeof introduction), setup_.secret) && say(caller.socket, welcome)) {
    deliver(introduction.key, {static_cast<int>(introduction.rank), false, std::move(caller.socket), {}});
  }
  return true;
}

/// Takes one attempt further. Returns why it has failed, if it has.
std::string Switchboard::converse(Dial& dial, Handshake& attempt) const {
  const std::string expected = greeting(setup_.job, dial.rank);
  if (attempt.heard == expected) {
    const std::string trouble = attempt.listen_for(expected.size() + welcome.size());
    return trouble.empty() ? "" : "the job's token was not accepted (" + trouble + ")";
  }
  if (std::string trouble = attempt.listen_for(expected.size()); !trouble.empty()) return trouble;
  if (!expected.starts_with(attempt.heard)) return "something else answers there";
  if (attempt.heard != expected) return {};

  const Introduction introduction{dial.key, setup_.rank};
  const std::string words = std::string(reinterpret_cast<const char*>(&introduction), sizeof introduction);
  dial.introduced = true;
  return say(attempt.socket, words + setup_.secret) ? "" : errno_text();
}

/// Returns whether the dial is over, one way or the other.
bool Switchboard::pursue(Dial& dial) {
  const Contact& contact = contacts_[dial.rank];
  const auto note_failure = [&](const std::string& address, const std::string& why) {
    dial.failures += fmt::format("\n  {} port {}: {}", address, contact.port, why);
  };

  for (auto attempt = dial.attempts.begin(); attempt != dial.attempts.end();) {
    const std::string trouble = converse(dial, *attempt);
    if (dial.introduced) {
      // This address leads to the right rank, so no other is needed.
      dial.untried.clear();
      dial.attempts.remove_if([&](const Handshake& other) { return &other != &*attempt; });
    }
    if (trouble.empty() && attempt->heard.size() > greeting(setup_.job, dial.rank).size()) {
      routes_[contact.host] = attempt->address;
      deliver(dial.desk, {dial.rank, true, std::move(attempt->socket), {}});
      return true;
    }
    if (!trouble.empty()) note_failure(attempt->address, trouble);
    attempt = trouble.empty() ? std::next(attempt) : dial.attempts.erase(attempt);
  }

  for (; !dial.untried.empty() && (dial.attempts.empty() || dial.next_attempt.passed()); dial.untried.pop_front()) {
    if (Socket socket = start_connecting(dial.untried.front(), contact.port, setup_.host_timeout)) {
      dial.attempts.push_back({std::move(socket), dial.untried.front()});
      dial.next_attempt = Deadline(head_start);
    } else if (errno == EMFILE || errno == ENFILE) {
      // That says nothing about the peer.
      dial.next_attempt = Deadline(head_start);
      if (dial.persistent || !dial.attempts.empty()) return false;
      deliver(dial.desk, {dial.rank, true, {}, fmt::format(" {}; see ulimit -n", errno_text()), true});
      return true;
    } else {
      note_failure(dial.untried.front(), errno_text());
    }
  }
  if (!dial.attempts.empty()) return false;
  deliver(dial.desk, {dial.rank, true, {}, dial.failures.empty() ? " its host has no address" : dial.failures});
  return true;
}

}  // namespace colligo::net
