#pragma once

#include <optional>

#include "p2p/packet.hpp"
#include "transport/eager_buffers.hpp"
#include "transport/shm/ring.hpp"

namespace colligo::p2p {

/// Carries all groups' packets to and from one peer, in order. It uses two rings if the peer is on this host, and
/// otherwise the network.
class Connection {
 public:
  /// The longest packet on the network, header included.
  static constexpr std::size_t max_network_packet = 128 << 10;

  Connection(const shm::RingLayout& layout, int own_local_rank, int peers_local_rank)
      : local_(Local{{layout, own_local_rank, peers_local_rank}, &layout.wakeups(peers_local_rank)}) {}

  /// `network` is empty before the job has connected, and after it has disconnected.
  Connection(std::optional<transport::EagerBuffers>& network, int in_job) : network_(&network), peer_(in_job) {}

  bool is_local() const { return local_.has_value(); }

  std::size_t max_payload() const {
    return local_ ? local_->rings.max_payload() : max_network_packet - sizeof(Packet::Encoded);
  }

  /// How much of a message of `bytes` goes in each packet. In shared memory the receiver copies one packet out while
  /// the sender copies the next one in, so even a short message is cut into a few, of at least `least` bytes.
  std::size_t fragment_size(std::size_t bytes, std::size_t least) const {
    if (!local_) return max_payload();
    return std::min(std::max(round_up(bytes / 4, shm::line), least), local_->rings.block_size());
  }

  /// Whether `bytes`, at most `max_payload()`, can be sent now: in one packet, or in packets of `fragment` bytes.
  bool has_room(std::size_t bytes, std::size_t fragment = SIZE_MAX) {
    if (local_) return local_->rings.has_room(bytes, fragment);
    return *network_ && (*network_)->has_room(peer_);
  }

  /// Needs `has_room`. Returns a number for `is_dispatched`.
  std::uint64_t send(const Packet& packet, ConstBytes payload) {
    if (!local_) return send_over_network(packet.encode(), payload);
    local_->rings.write(packet.encode(), payload);
    return 0;
  }

  /// Whether that packet will arrive even if this process ends now.
  bool is_dispatched(std::uint64_t packet) const { return local_ || packet <= (*network_)->dispatched(peer_); }

  /// Wakes the peer's threads that sleep in a wait. Call it after sending, and after making room.
  void notify() const {
    if (local_) local_->wakeups->packets.notify();
  }

  /// Wakes the peer's progress thread, because this rank is waiting for packets that only the peer can send.
  void ask_for_progress() const {
    if (local_) local_->wakeups->progress_wanted.notify();
  }

  /// Wakes the peer's progress thread to empty the ring, even if the peer has no request pending.
  void ask_for_room() const {
    if (local_) local_->wakeups->unparked.notify();
  }

  // These three are only for a peer on another host.
  /// Why sending has failed. Empty if it has not.
  std::string send_error() const { return *network_ ? (*network_)->send_error(peer_) : ""; }
  /// Sends a ping. The pong shows that everything the peer sent before it has arrived. Returns a number for
  /// `has_arrived`.
  std::uint64_t ping() {
    if (!hears()) return 0;
    send({.type = Packet::Type::ping, .bytes = ++pings_}, {});
    return pings_;
  }
  bool has_arrived(std::uint64_t ping) const { return pongs_ >= ping || !hears(); }

  /// The packets sent over the network, and those that `count_received` has counted.
  std::pair<std::uint64_t, std::uint64_t> network_packets() const { return {sent_, received_}; }
  void count_received() { ++received_; }

  /// Takes a `ping` or a `pong`.
  void receive(const Packet& packet) {
    check_wire(!local_);
    if (packet.type == Packet::Type::pong) pongs_ = packet.bytes;
    if (packet.type == Packet::Type::ping) send({.type = Packet::Type::pong, .bytes = packet.bytes}, {});
  }

  // Only for a local peer. Packets from the network arrive through `EagerBuffers::progress`.
  shm::RingPair& rings() { return local_->rings; }

 private:
  struct Local {
    shm::RingPair rings;
    shm::Wakeups* wakeups;
  };

  [[gnu::noinline]] std::uint64_t send_over_network(const Packet::Encoded& header, ConstBytes payload) {
    ++sent_;
    const auto fill = [&](std::byte* to) {
      std::memcpy(to, &header, sizeof header);
      put(to + sizeof header, payload);
    };
    return (*network_)->post(peer_, sizeof header + payload.size(), std::ref(fill));
  }

  bool hears() const { return *network_ && (*network_)->transport().hears(peer_); }

  std::optional<Local> local_;
  std::optional<transport::EagerBuffers>* network_ = nullptr;
  int peer_ = 0;
  std::uint64_t sent_ = 0;
  std::uint64_t received_ = 0;
  std::uint64_t pings_ = 0;
  std::uint64_t pongs_ = 0;
};

}  // namespace colligo::p2p
