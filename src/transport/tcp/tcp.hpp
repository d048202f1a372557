#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>

#include "control/connection_manager.hpp"
#include "transport/peer_state.hpp"
#include "transport/transport.hpp"

namespace colligo::transport {

/// A transport on sockets of its own, so that payloads go straight between the kernel and their buffers.
/// On the wire a message is its 32-bit length, padding if it is long, and then its bytes.
class TcpTransport final : public Transport {
 public:
  enum class Mode : std::uint8_t {
    paired,   ///< Both ends always post, so one socket serves both directions, and the lower rank dials.
    mail,     ///< The sender dials. Nothing unread lies in its socket, so its exit cannot reset the connection.
    watchful  ///< As `mail`, and the connections end if the other host falls silent.
  };

  /// `key` is the same on all peers, and names no other transport of the job. `rank` is this one's in the job.
  TcpTransport(std::shared_ptr<control::ConnectionManager> connections, std::uint64_t key, int rank, Mode mode);

  /// Addresses are ranks in the job, so they need no exchange.
  void connect(std::vector<int> ranks);

  std::string address() override { return std::to_string(rank_); }
  void connect(const std::vector<std::string>& addresses, int self) override;
  void send(int peer, std::span<const std::byte> message, Request& request) override;
  void recv(int peer, std::span<std::byte> buffer, Request& request) override;
  int probe() override;
  bool progress() override;
  int arm() override { return poller_.get(); }
  bool hears(int peer) override;

  /// What the end of a broken recv's connection says about the peer.
  PeerState peer_state(int peer) { return peers_[peer].peer_state; }
  /// Whether a watchful connection from the peer has been silent for nearly as long as it may be.
  bool is_fading(int peer);

 private:
  struct Send {
    std::uint32_t length;
    const std::byte* data;
    Request* request;
  };

  struct Recv {
    std::span<std::byte> buffer;
    Request* request;
  };

  struct Peer {
    std::shared_ptr<control::Socket> out, in;
    bool dialled = false;
    bool linked = false;  // Whether `in` has ever been open.
    bool writable = false;
    bool readable = false;
    bool hung_up = false;
    bool has_spoken = false;
    std::string out_ended, in_ended;  // Why.
    PeerState peer_state = PeerState::present;

    std::deque<Send> sends;
    std::size_t sent = 0;  // Of the first send, with its length.

    std::deque<Recv> recvs;
    std::vector<std::byte> ahead;  // Read along with a length, to save a short message a system call.
    std::span<std::byte> unread;
    std::optional<std::uint32_t> length;  // Of the message that the first recv is taking.
    std::size_t received = 0;
  };

  void need_link(int peer, Peer& state, bool sending);
  void admit(control::ConnectionManager::Arrival arrival);
  bool write(Peer& peer);
  bool read(Peer& peer);
  bool take_message(Peer& peer);
  std::size_t read_some(Peer& peer, std::span<std::byte> into);
  bool read_ahead(Peer& peer);
  std::string note_end(Peer& peer, int error) const;

  std::shared_ptr<control::ConnectionManager> connections_;
  std::uint64_t key_;
  int rank_;
  Mode mode_;
  std::shared_ptr<control::ConnectionManager::AcceptQueue> accept_queue_;
  Descriptor poller_;
  std::vector<int> ranks_;
  std::map<int, Peer> peers_;
  int probed_ = -1;
};

}  // namespace colligo::transport
