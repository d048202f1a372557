#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>

#include "control/connection_manager.hpp"
#include "transport/peer_state.hpp"
#include "transport/transport.hpp"

namespace colligo::transport {

/// A transport over TCP. Each instance has its own sockets, so payloads go straight between the kernel and the caller's
/// buffers. On the wire a message is its 32-bit length, padding if it is long, and then its bytes.
class TcpTransport final : public Transport {
 public:
  enum class Mode : std::uint8_t {
    paired,  ///< One socket carries both directions, and the lower rank connects. Both ends must always post.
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
    std::shared_ptr<control::Socket> out, in;
    bool dialled = false;
    bool linked = false;  // Whether `in` has ever been open.
    bool writable = false;
    bool readable = false;
    bool hung_up = false;
    bool has_spoken = false;
    std::string out_ended, in_ended;  // Why each direction ended. Empty until it does.
    PeerState peer_state = PeerState::present;
    std::error_code dial_error;

    std::deque<Send> sends;
    std::size_t sent = 0;  // Bytes written of the first send, including its header.

    std::deque<Recv> recvs;
    std::vector<std::byte> ahead;  // Read-ahead buffer: one system call reads a length and a short message.
    std::span<std::byte> unread;
    std::optional<std::uint32_t> length;  // Of the message being received, once its header is read.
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
