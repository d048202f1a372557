#include "transport/tcp/striping.hpp"

#include <list>
#include <numeric>

#include "control/endpoint.hpp"
#include "util/deadline.hpp"

namespace colligo::transport {

/// One group's transport. It wraps one of the multiplexer, in which each further path is a peer of its own.
class TcpStriping::StripedTransport final : public Transport {
 public:
  StripedTransport(TcpStriping& striping, std::uint64_t context, std::vector<int> ranks)
      : striping_(striping), ranks_(std::move(ranks)), inner_(striping.multiplexer_.open(context, ranks_)) {}

  std::string address() override { return inner_->address(); }
  void connect(const std::vector<std::string>& addresses, int self) override {
    for (const std::string& address : addresses) ranks_.push_back(std::stoi(address));
    inner_->connect(addresses, self);
  }

  void send(int peer, ConstBytes message, Request& request) override {
    Peer& to = peer_at(peer);
    if (to.paths == nullptr) return inner_->send(peer, message, request);
    Stripes stripes{static_cast<std::uint32_t>(message.size())};
    if (message.size() >= least_striped) {
      stripes = to.paths->split(message.size(), unwritten(to));
    } else {
      to.paths->note_short_send();
      if (message.size() != announcement_bytes) return inner_->send(peer, message, request);
    }

    Transfer& transfer = start(to, request, message.size(), false);
    if (stripes[0] < message.size() || message.size() == announcement_bytes) {
      std::memcpy(transfer.announcement.data(), stripes.data(), sizeof stripes);
      inner_->send(peer, transfer.announcement, transfer.add(0, announcement_bytes));
    }
    for_each_stripe(stripes, message, [&](int path, ConstBytes stripe) {
      inner_->send(index_of(to, path), stripe, transfer.add(path, stripe.size()));
    });
  }

  void recv(int peer, Bytes buffer, Request& request) override {
    Peer& from = peer_at(peer);
    if (from.paths == nullptr) return inner_->recv(peer, buffer, request);
    from.recvs.push_back({buffer, &request});
    activate(from);
    match_recvs(from);
  }

  int probe() override { return -1; }

  bool progress() override {
    bool moved = inner_->progress();
    if (active_.empty()) return moved;
    const bool checks = next_check_.passed();
    if (checks) next_check_ = Deadline(check_interval);
    for (Peer* const peer : active_) {
      if (match_recvs(*peer)) moved = true;
      if (std::erase_if(peer->transfers, [&](Transfer& transfer) { return finish(*peer, transfer); }) > 0) moved = true;
      if (checks) check_paths(*peer);
      peer->active = !peer->recvs.empty() || !peer->transfers.empty();
    }
    std::erase_if(active_, [](const Peer* peer) { return !peer->active; });
    return moved;
  }

  int arm() override { return inner_->arm(); }
  void sleep(Duration limit) override { inner_->sleep(std::min<Duration>(limit, check_interval)); }
  void linger() override { inner_->linger(); }
  std::optional<Duration> round_trip(int peer) override { return inner_->round_trip(peer); }

  bool hears(int peer) override {
    const Peer& from = peer_at(peer);
    bool heard = false;
    for (int path = 0; path < max_paths; ++path) heard = inner_->hears(index_of(from, path)) || heard;
    return heard;
  }

 private:
  static constexpr std::chrono::milliseconds check_interval{250};

  /// A message of the inner transport: a stripe or an announcement.
  struct Part {
    int path;
    std::size_t length;
    Request request{};

    bool pending() const { return request.state == Request::State::pending; }
  };

  /// A message whose parts are posted.
  struct Transfer {
    Request* request;
    std::size_t length;
    bool receiving;
    std::array<std::byte, announcement_bytes> announcement{};
    std::list<Part> parts{};

    Request& add(int path, std::size_t bytes) { return parts.emplace_back(Part{path, bytes}).request; }
  };

  struct Recv {
    Bytes buffer;
    Request* request;
  };

  struct Peer {
    int index;
    Paths* paths;  // Null if there can be no further path. Messages then pass straight to the inner transport.
    // The recvs whose messages have yet to begin. Only the first is posted, as `next`, since it is not known before
    // how many messages of path 0 it takes.
    std::deque<Recv> recvs{};
    std::optional<Request> next{};
    std::list<Transfer> transfers{};
    bool malformed = false;  // Whether an announcement was refused, after which nothing can be received.
    bool active = false;     // Whether it is in `active_`.
  };

  template <class Byte, class Visit>
  static void for_each_stripe(const Stripes& stripes, std::span<Byte> message, Visit visit) {
    for (int path = 0; path < max_paths; ++path) {
      if (stripes[path] > 0) visit(path, message.first(stripes[path]));
      message = message.subspan(stripes[path]);
    }
  }

  int index_of(const Peer& peer, int path) const { return peer.index + (path * static_cast<int>(ranks_.size())); }

  Peer& peer_at(int peer) {
    if (const auto known = peers_.find(peer); known != peers_.end()) return known->second;
    return peers_.emplace(peer, Peer{peer, striping_.paths_to(ranks_[peer])}).first->second;
  }

  void activate(Peer& peer) {
    if (!peer.active) active_.push_back(&peer);
    peer.active = true;
  }

  Transfer& start(Peer& peer, Request& request, std::size_t length, bool receiving) {
    activate(peer);
    return peer.transfers.emplace_back(Transfer{&request, length, receiving});
  }

  static std::array<std::size_t, max_paths> unwritten(const Peer& peer) {
    std::array<std::size_t, max_paths> bytes{};
    for (const Transfer& transfer : peer.transfers) {
      for (const Part& part : transfer.parts)
        bytes[part.path] += !transfer.receiving && part.pending() ? part.length : 0;
    }
    return bytes;
  }

  /// Gives each message that has come on path 0 to its recv. Returns whether there was any.
  bool match_recvs(Peer& peer) {
    for (bool moved = false;; moved = true) {
      if (peer.recvs.empty()) return moved;
      const Recv recv = peer.recvs.front();
      if (!peer.next && !peer.malformed) inner_->recv(peer.index, recv.buffer, peer.next.emplace());
      if (peer.next && peer.next->state == Request::State::pending) return moved;
      peer.recvs.pop_front();
      const std::optional<Request> first = std::exchange(peer.next, std::nullopt);
      if (first && first->bytes != announcement_bytes) {
        if (first->bytes >= least_striped) peer.paths->note_long_recv(0);
        *recv.request = *first;
      } else if (!first || !post_stripes(peer, recv)) {
        peer.malformed = true;
        *recv.request = {Request::State::broken, 0, "has sent a message that is too long or malformed"};
      }
    }
  }

  /// Posts the stripes that the announcement in the buffer of `recv` lists. Returns false if it is malformed.
  bool post_stripes(Peer& peer, const Recv& recv) {
    Stripes stripes{};
    std::memcpy(stripes.data(), recv.buffer.data(), sizeof stripes);
    const std::size_t length = std::accumulate(stripes.begin(), stripes.end(), std::size_t{0});
    if (length < announcement_bytes || length > recv.buffer.size()) return false;
    for (int path = 1; path < max_paths; ++path) {
      if (stripes[path] > 0 && !peer.paths->has(path)) return false;
    }
    Transfer& transfer = start(peer, *recv.request, length, true);
    for_each_stripe(stripes, recv.buffer, [&](int path, Bytes stripe) {
      inner_->recv(index_of(peer, path), stripe, transfer.add(path, stripe.size()));
    });
    return true;
  }

  /// Drops the parts that are done, and completes the request once no part is pending. Returns whether it has.
  static bool finish(const Peer& peer, Transfer& transfer) {
    std::erase_if(transfer.parts, [&](Part& part) {
      if (part.request.state != Request::State::done) return false;
      if (!transfer.receiving) return true;
      if (transfer.length >= least_striped) peer.paths->note_long_recv(part.path);
      if (part.request.bytes == part.length) return true;
      part.request = {Request::State::broken, 0, "has sent a stripe that is too short"};
      return false;
    });
    if (std::ranges::any_of(transfer.parts, &Part::pending)) return false;
    *transfer.request =
        transfer.parts.empty() ? Request{Request::State::done, transfer.length, {}} : transfer.parts.front().request;
    return true;
  }

  static void check_paths(const Peer& peer) {
    for (const Transfer& transfer : peer.transfers) {
      for (const Part& part : transfer.parts) {
        if (part.path > 0 && part.pending()) peer.paths->check(part.path);
      }
    }
  }

  TcpStriping& striping_;
  std::vector<int> ranks_;
  std::map<int, Peer> peers_;
  std::vector<Peer*> active_;  // The peers with recvs or transfers.
  Deadline next_check_{check_interval};
  std::unique_ptr<Transport> inner_;  // Declared last, so it is destroyed before the requests that it points to.
};

TcpStriping::TcpStriping(std::shared_ptr<control::ConnectionManager> manager, int rank, FindPaths find_paths)
    : manager_(std::move(manager)),
      rank_(rank),
      find_paths_(std::move(find_paths)),
      multiplexer_(manager_, rank, [this](int peer, int path, SharedConnection& connection) {
        Paths* const paths = paths_to(peer);
        if (paths != nullptr && path >= 0 && path < max_paths) paths->attach(path, connection);
      }) {}

std::unique_ptr<Transport> TcpStriping::open(std::uint64_t context, std::vector<int> ranks) {
  return std::make_unique<StripedTransport>(*this, context, std::move(ranks));
}

/// Returns null if either host has a single address. Both ends decide alike.
Paths* TcpStriping::paths_to(int rank) {
  // Loopback does not count, because only a rank's neighbours list it among that rank's addresses.
  const auto has_several = [&](int whose) {
    const std::vector<std::string> addresses = manager_->addresses_of(whose);
    return std::ssize(addresses) - std::ranges::count(addresses, std::string(control::loopback)) > 1;
  };
  const std::lock_guard lock(mutex_);
  const auto [entry, fresh] = paths_.try_emplace(rank);
  if (fresh && has_several(rank_) && has_several(rank)) {
    // The limit is longer than the heartbeats', so that those report the loss of a whole host first.
    entry->second =
        std::make_unique<Paths>(rank_ < rank ? std::bind_front(&TcpStriping::dial, this, rank) : Paths::Dial(),
                                2 * std::min<Duration>(manager_->host_timeout(), std::chrono::hours(24)));
  }
  return entry->second.get();
}

void TcpStriping::dial(int rank, const control::PathAddresses& first) {
  int path = 0;
  for (const control::PathAddresses& addresses : find_paths_(first, manager_->addresses_of(rank))) {
    if (++path < max_paths) multiplexer_.dial(rank, path, addresses);
  }
}

}  // namespace colligo::transport
