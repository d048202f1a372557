#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>

#include "control/connection_manager.hpp"
#include "transport/peer_state.hpp"
#include "transport/tcp/frames.hpp"
#include "transport/transport.hpp"

namespace colligo::transport {

/// A transport over TCP for messages that the receiver may not expect. Each instance has its own sockets, so payloads
/// go straight between them and the caller's buffers. A frame's header is the 32-bit length of its payload.
class TcpTransport final : public Transport {
 public:
  enum class Mode : std::uint8_t {
    /// One socket for each direction, and the sender connects. The sender's socket never holds unread data, so its exit
    /// closes the connection cleanly, without a reset.
    messages,
    heartbeats  ///< Like `messages`, and a connection also ends if the other host stops answering keepalive probes.
  };

  /// `key` is the same on all peers, and unique among the job's transports. `rank` is this process's rank in the job.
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
  bool reconnect(int peer) override;
  bool hears(int peer) override;

  /// After a recv has failed: the peer's state, as inferred from how the connection ended.
  PeerState peer_state(int peer) { return peers_[peer].peer_state; }
  /// Why connecting to `peer` has failed, if it has.
  std::error_code dial_error(int peer) { return peers_[peer].dial_error; }
  /// Whether the `heartbeats` connection from `peer` has missed keepalive probes and is close to the host timeout.
  bool is_ending(int peer);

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
    control::Socket out, in;
    bool dialled = false;
    bool linked = false;  // Whether `in` has ever been open.
    bool writable = false;
    std::string out_ended, in_ended;  // Why each direction ended. Empty until it does.
    PeerState peer_state = PeerState::present;
    std::error_code dial_error;

    std::deque<Send> sends;
    std::size_t sent = 0;  // Bytes written of the first send, including its header.

    std::deque<Recv> recvs;
    FrameReader reader;
    std::optional<std::uint32_t> length;  // Of the message being received, once its header is read.
    std::size_t received = 0;
  };

  void admit(control::ConnectionManager::Arrival arrival);
  bool write(Peer& peer);
  bool read(Peer& peer);
  bool take_message(Peer& peer);
  bool read_ahead(Peer& peer);
  void check_input(Peer& peer) const;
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
