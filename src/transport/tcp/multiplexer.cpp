#include "transport/tcp/multiplexer.hpp"

#include <thread>

#include "transport/tcp/tcp_state.hpp"
#include "util/deadline.hpp"
#include "util/digest.hpp"

namespace colligo::transport {

using namespace std::chrono_literals;

/// One group's view of the connections. It polls only the sockets on which it has requests, and shares no polling state
/// with other groups.
class TcpMultiplexer::ContextTransport final : public Transport {
 public:
  ContextTransport(TcpMultiplexer& multiplexer, std::uint64_t context, std::vector<int> ranks)
      : multiplexer_(multiplexer), context_(context), ranks_(std::move(ranks)) {}

  ~ContextTransport() override { multiplexer_.close(context_, ranks_); }

  std::string address() override { return std::to_string(multiplexer_.rank_); }
  void connect(const std::vector<std::string>& addresses, int /*self*/) override {
    for (const std::string& address : addresses) ranks_.push_back(std::stoi(address));
  }

  void send(int peer, ConstBytes message, Request& request) override {
    Peer& to = peer_at(peer);
    if (to.connection.send(to.stream, message, request)) activate(to);
  }

  void recv(int peer, Bytes buffer, Request& request) override {
    Peer& from = peer_at(peer);
    if (from.connection.recv(from.stream, buffer, request)) activate(from);
  }

  int probe() override { return -1; }

  bool progress() override {
    if (active_.empty()) return false;
    watch(nullptr);
    if (active_.size() == 1 && watched_[0].fd >= 0 && ++single_peer_calls_ % calls_per_poll != 0) {
      // With one active peer, skip `poll` and treat its socket as ready. A read or write that finds it not ready costs
      // no more than the `poll`, and one that succeeds has saved a system call.
      watched_[0].revents = watched_[0].events;
    } else if (poll(watched_.data(), watched_.size(), 0) < 0 || watched_.back().revents != 0) {
      // The poll fails if there are more peers than this process may have descriptors. An arrival then reports that.
      multiplexer_.admit_arrivals();
    }
    bool moved = false;
    for (std::size_t i = 0; i < active_.size(); ++i) {
      Peer& peer = *active_[i];
      const SharedConnection::Progress progress = peer.connection.progress(peer.stream, watched_[i].revents);
      moved = moved || progress.moved;
      peer.active = progress.pending;
    }
    std::erase_if(active_, [](const Peer* peer) { return !peer->active; });
    return moved;
  }

  int arm() override { return several; }

  // Another thread may take this group's frames off a socket, so the sleeper also needs an event that it can notify.
  void sleep(Duration limit) override {
    watched_.reserve(active_.size() + 2);  // Nothing may throw while the connections point to the event.
    std::unique_ptr<EventFd> event = multiplexer_.borrow_event();
    watch(event.get());
    watched_.push_back({event->get(), POLLIN, 0});
    sleep_on(watched_, limit);
    for (const Peer* peer : active_) peer->connection.watch(peer->stream);
    if (watched_.back().revents != 0) event->clear();
    multiplexer_.return_event(std::move(event));
  }

  // The process may be about to exit with another group's frames unread. The kernel then resets the connection, and
  // discards what it has not transmitted.
  void linger() override {
    const Deadline deadline(1s);
    for (const auto& [index, peer] : peers_) {
      while (peer.connection.has_unsent(peer.stream) && !deadline.passed()) std::this_thread::sleep_for(200us);
    }
  }

  bool hears(int peer) override {
    const auto known = peers_.find(peer);
    return known != peers_.end() && known->second.connection.hears(known->second.stream);
  }

  // A connection that is still being made counts as near, so that the first call does not start with a burst.
  std::optional<Duration> round_trip(int peer) override {
    std::optional<Duration> time = Duration::zero();
    peer_at(peer).connection.with_socket([&](const control::Socket& socket) {
      const std::optional<TcpState> state = tcp_state(socket);
      time = state ? std::optional(state->shortest_round_trip) : std::nullopt;
    });
    return time;
  }

 private:
  // With one active peer, `progress` still calls `poll` once in this many calls, to find new connections.
  static constexpr unsigned calls_per_poll = 16;

  struct Peer {
    SharedConnection& connection;
    SharedConnection::Stream& stream;
    bool active = false;  // Whether it is in `active_`.
  };

  Peer& peer_at(int peer) {
    if (const auto known = peers_.find(peer); known != peers_.end()) return known->second;
    multiplexer_.admit_arrivals();  // So that the new stream does not start on a socket that has been replaced.
    const int size = static_cast<int>(ranks_.size());
    SharedConnection& connection = multiplexer_.connection_to(ranks_[peer % size], peer / size);
    return peers_.emplace(peer, Peer{connection, connection.open(context_)}).first->second;
  }

  void activate(Peer& peer) {
    if (!peer.active) active_.push_back(&peer);
    peer.active = true;
  }

  /// Fills `watched_` with an entry for each of `active_`, and then one for the accept queue.
  void watch(const EventFd* sleeper) {
    watched_.clear();
    for (const Peer* peer : active_) watched_.push_back(peer->connection.watch(peer->stream, sleeper));
    watched_.push_back({multiplexer_.accept_queue_->descriptor(), POLLIN, 0});
  }

  TcpMultiplexer& multiplexer_;
  const std::uint64_t context_;
  std::vector<int> ranks_;
  std::map<int, Peer> peers_;
  std::vector<Peer*> active_;  // The peers with pending requests.
  std::vector<pollfd> watched_;
  unsigned single_peer_calls_ = 0;
};

namespace {

std::uint64_t connection_key() { return Digest().add("collectives").value(); }

}  // namespace

TcpMultiplexer::TcpMultiplexer(std::shared_ptr<control::ConnectionManager> manager, int rank, OnAttach on_attach)
    : manager_(std::move(manager)),
      rank_(rank),
      on_attach_(std::move(on_attach)),
      accept_queue_(manager_->open(connection_key())) {}

std::unique_ptr<Transport> TcpMultiplexer::open(std::uint64_t context, std::vector<int> ranks) {
  auto transport = std::make_unique<ContextTransport>(*this, context, std::move(ranks));
  const std::lock_guard lock(mutex_);
  contexts_[context] = ContextState::open;
  return transport;
}

void TcpMultiplexer::dial(int rank, int path, const control::PathAddresses& addresses) {
  manager_->dial_path(rank, connection_key(), accept_queue_, path, addresses);
}

SharedConnection& TcpMultiplexer::connection_to(int rank, int path) {
  SharedConnection::Setup setup{std::bind_front(&TcpMultiplexer::state_of, this), {}};
  if (rank_ < rank && path == 0)
    setup.dial = [this, rank] { manager_->dial(rank, connection_key(), accept_queue_, false); };
  const std::lock_guard lock(mutex_);
  return connections_.try_emplace({rank, path}, std::move(setup)).first->second;
}

void TcpMultiplexer::admit_arrivals() {
  const std::lock_guard lock(admitting_);
  for (control::ConnectionManager::Arrival& arrival : accept_queue_->take()) {
    SharedConnection& connection = connection_to(arrival.rank, arrival.path);
    if (arrival.socket) {
      arrival.socket.extend_timeout();
      connection.attach(std::move(arrival.socket));
      if (on_attach_) on_attach_(arrival.rank, arrival.path, connection);
    } else {
      connection.fail((arrival.own_fault ? "cannot open a socket:" : "cannot be reached:") + arrival.failure,
                      arrival.own_fault);
    }
  }
}

TcpMultiplexer::ContextState TcpMultiplexer::state_of(std::uint64_t context) {
  const std::lock_guard lock(mutex_);
  const auto known = contexts_.find(context);
  return known != contexts_.end() ? known->second : ContextState::unknown;
}

void TcpMultiplexer::close(std::uint64_t context, const std::vector<int>& ranks) noexcept {
  // Only the latest closed contexts are remembered. A frame for an older one counts as early, which is bounded too.
  constexpr std::size_t max_closed = 4096;
  std::unique_lock lock(mutex_);
  try {
    closed_.push_back(context);
    contexts_[context] = ContextState::closed;
  } catch (const std::bad_alloc&) {
    contexts_.erase(context);
  }
  if (closed_.size() > max_closed) {
    contexts_.erase(closed_.front());
    closed_.pop_front();
  }
  // Any member may have sent frames, not only those that this rank has posted for.
  for (const int rank : ranks) {
    auto known = connections_.lower_bound({rank, 0});
    for (; known != connections_.end() && known->first.first == rank; ++known) {
      lock.unlock();
      known->second.close(context);
      lock.lock();
    }
  }
}

/// One event is kept. Further ones exist only while several threads sleep at once.
std::unique_ptr<EventFd> TcpMultiplexer::borrow_event() {
  const std::lock_guard lock(mutex_);
  return spare_event_ ? std::move(spare_event_) : std::make_unique<EventFd>();
}

void TcpMultiplexer::return_event(std::unique_ptr<EventFd> event) {
  const std::lock_guard lock(mutex_);
  if (!spare_event_) spare_event_ = std::move(event);
}

}  // namespace colligo::transport
