#include "control/connection_manager.hpp"

#include <fmt/core.h>

#include "control/auth_acceptor.hpp"
#include "control/congestion.hpp"
#include "control/connector.hpp"
#include "util/serialize.hpp"

namespace colligo::control {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_early = 4096;
constexpr std::size_t max_closed = 256;
constexpr Duration head_start = 100ms;
constexpr Duration redial_pause = 10ms;

/// The note in a rank's handshake: the key of the accept queue, the client's rank, and the path.
using DialNote = std::tuple<std::uint64_t, int, int>;

}  // namespace

/// One call of `dial`, and its policy for retries.
struct ConnectionManager::Dial {
  Dial(ConnectionManager& owner, int to, std::uint64_t queue_key, std::weak_ptr<AcceptQueue> queue, bool waits,
       int path_index = 0, const std::optional<Endpoint>& source = {})
      : manager(owner),
        rank(to),
        key(queue_key),
        accept_queue(std::move(queue)),
        persistent(waits),
        path(path_index),
        connector(manager.strand_, {.handshake_config = manager.handshake_config_of(rank),
                                    .note = pack(DialNote(key, manager.setup_.rank, path)),
                                    .head_start = head_start,
                                    .host_timeout = manager.setup_.host_timeout,
                                    .source = source,
                                    .retry = std::bind_front(&Dial::retry, this),
                                    .on_done = [this] { finish(); }}) {}

  std::string& known_address() { return manager.known_addresses_[manager.peer_addresses_[rank].host]; }

  std::optional<Duration> retry(const Connector::Route& route) {
    if (accept_queue.expired()) return std::nullopt;
    if (lacks_descriptors(route.error)) {
      if (manager.acceptor_->make_room()) return 0s;
      const bool may_free_one = manager.acceptor_->has_pending_clients() ||
                                std::ranges::any_of(connector.routes(), [](const auto& one) { return !!one.socket; });
      if (persistent || may_free_one) return head_start;
    }
    // The right rank was reached, but it evicted this connection or had no descriptor for it.
    const bool exhausted = route.error == ClientHandshake::Outcome::exhausted;
    if (exhausted && persistent) return head_start;
    if (exhausted || route.error == ClientHandshake::Outcome::evicted) {
      if (++redials * redial_pause < manager.setup_.host_timeout) return redial_pause;
    }
    // An outage that the heartbeat's connections survive can outlast a connect, whose retransmissions are further
    // apart. So an address that has worked gets a second attempt, and the heartbeat decides whether the host is lost.
    const bool outage = route.error == std::errc::timed_out && !persistent && route.endpoint.host() == known_address();
    if (outage && !std::exchange(timed_out, true)) return redial_pause;
    return std::nullopt;
  }

  Arrival failure() const {
    Arrival arrival{rank, true, {}, connector.routes().empty() ? " its host has no address" : ""};
    for (const Connector::Route& route : connector.routes()) {
      const std::string why = route.error.message();
      if (lacks_descriptors(route.error)) return {rank, true, {}, " " + why + "; see ulimit -n", true, route.error};
      arrival.failure += fmt::format("\n  {} port {}: {}", route.endpoint.host(), route.endpoint.port(), why);
      if (!arrival.error || is_silence(route.error)) arrival.error = route.error;
    }
    return arrival;
  }

  void finish() {
    Connector::Route* const route = connector.connected();
    if (route != nullptr && path == 0) known_address() = route->endpoint.host();
    Arrival arrival =
        route != nullptr ? Arrival{rank, true, manager.prepare(key, std::move(route->socket)), {}} : failure();
    arrival.path = path;
    manager.deliver(accept_queue, std::move(arrival));
    manager.sweep_.notify();
  }

  void start(const std::vector<std::string>& addresses) {
    manager.sweep_.notify();
    for (const std::string& address : addresses) {
      if (const auto endpoint = Endpoint::parse(address, manager.peer_addresses_[rank].port)) connector.add(*endpoint);
    }
    if (connector.done()) finish();
  }

  ConnectionManager& manager;
  int rank;
  std::uint64_t key;
  std::weak_ptr<AcceptQueue> accept_queue;
  bool persistent;
  int path;
  int redials = 0;
  bool timed_out = false;
  Connector connector;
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

ConnectionManager::ConnectionManager(Setup setup)
    : setup_(std::move(setup)), sweep_(strand_, [this] {
        dials_.remove_if([](const Dial& dial) { return dial.accept_queue.expired() || dial.connector.done(); });
      }) {
  Socket listener([] { return Endpoint::anywhere(0).listen(); });
  checked(listener.get(), "listen for other hosts");
  port_ = Endpoint::bound_to(listener).port();
  const auto on_accept = [this](Socket socket, const std::string& bytes) {
    const auto note = unpack<DialNote>(bytes);
    if (!note) return;
    const auto [key, rank, path] = *note;
    deliver(key, {.rank = rank, .socket = prepare(key, std::move(socket)), .failure = {}, .path = path});
  };
  const std::lock_guard lock(strand_);
  acceptor_ = std::make_unique<AuthAcceptor>(strand_, std::move(listener),
                                             AuthAcceptor::Options{handshake_config_of(setup_.rank), on_accept});
}

ConnectionManager::~ConnectionManager() { strand_.stop(); }

HandshakeConfig ConnectionManager::handshake_config_of(int rank) const {
  return {fmt::format("rank {} of {}", rank, setup_.job), setup_.secret, HandshakeConfig::Binding::address_and_port};
}

Socket ConnectionManager::prepare(std::uint64_t key, Socket socket) const {
  restore_bbr_if_distant(socket);
  if (!setup_.encrypt_data && key != heartbeat_key && key != rpc_key) socket.use_tls(nullptr);
  return socket;
}

std::string ConnectionManager::reached_at() {
  const std::lock_guard lock(strand_);
  return reached_at_;
}

void ConnectionManager::set_peer_addresses(std::vector<PeerAddress> peer_addresses) {
  const std::lock_guard lock(strand_);
  peer_addresses_ = std::move(peer_addresses);
}

std::vector<std::string> ConnectionManager::addresses_of(int rank) {
  const std::lock_guard lock(strand_);
  return rank >= 0 && rank < std::ssize(peer_addresses_) ? peer_addresses_[rank].addresses : std::vector<std::string>();
}

std::shared_ptr<ConnectionManager::AcceptQueue> ConnectionManager::open(std::uint64_t key) {
  auto accept_queue = std::make_shared<AcceptQueue>();
  const std::lock_guard lock(strand_);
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
  const std::lock_guard lock(strand_);
  const PeerAddress& peer = peer_addresses_[rank];
  Dial& dial = dials_.emplace_back(*this, rank, key, accept_queue, persistent);
  std::vector addresses{dial.known_address()};
  if (peer.host == peer_addresses_[setup_.rank].host) addresses.insert(addresses.end(), {loopback, "::1"});
  addresses.insert(addresses.end(), peer.addresses.begin(), peer.addresses.end());
  dial.start(addresses);
}

void ConnectionManager::dial_path(int rank, std::uint64_t key, const std::shared_ptr<AcceptQueue>& accept_queue,
                                  int path, const PathAddresses& addresses) {
  const std::lock_guard lock(strand_);
  dials_.emplace_back(*this, rank, key, accept_queue, false, path, Endpoint::parse(addresses.local, 0))
      .start(addresses.remote);
}

bool ConnectionManager::is_losing_packets(const AcceptQueue& accept_queue) {
  const std::lock_guard lock(strand_);
  return std::ranges::any_of(dials_, [&](const Dial& dial) {
    return dial.accept_queue.lock().get() == &accept_queue && dial.connector.is_losing_packets();
  });
}

bool ConnectionManager::has_arrivals(AcceptQueue& accept_queue) {
  // The acceptor holds `strand_` from admitting a client until it has delivered the connection.
  const std::lock_guard lock(strand_);
  const std::lock_guard queue_lock(accept_queue.mutex_);
  return !accept_queue.arrivals_.empty();
}

void ConnectionManager::deliver(const std::weak_ptr<AcceptQueue>& accept_queue, Arrival arrival) {
  const bool known = arrival.socket && arrival.rank >= 0 && arrival.rank < std::ssize(peer_addresses_);
  if (reached_at_.empty() && known && peer_addresses_[arrival.rank].host != peer_addresses_[setup_.rank].host) {
    reached_at_ = Endpoint::bound_to(arrival.socket).host();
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

}  // namespace colligo::control
