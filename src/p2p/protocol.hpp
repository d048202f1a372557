#pragma once

#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "p2p/connection.hpp"
#include "p2p/matcher.hpp"

namespace colligo::p2p {

/// The eager and rendezvous protocols of one rank in one group. One thread at a time; it never waits or reads a clock.
///
/// A short message is sent eagerly: its data travels at once, and the receiver keeps a copy if no recv is posted. The
/// sender pays for that memory with credit, which the receiver returns in batches. A long message, or a short one
/// without credit, goes by rendezvous: the sender announces it with an RTS, and sends the data when a recv has matched
/// it and answered with a CTS. So a receiver sees every message in order, but holds a bounded amount of data.
class Protocol {
 public:
  struct Setup {
    int rank;
    int size;
    std::vector<int> locals;  ///< The ranks on this host, by their place in `layout`.
    shm::Layout layout;
    /// The error for a request that cannot be served, though the group lives on.
    std::function<std::exception_ptr(const Request&, const std::string& why)> refusal;
  };

  explicit Protocol(Setup setup);

  /// The way to ranks on other hosts.
  std::optional<transport::EagerBuffers>& network() { return network_; }
  /// The shortest payload whose lines the receiver takes over; see `shm::take_line_ownership`.
  void set_least_owned(std::size_t bytes) { least_owned_ = bytes; }

  /// Whether `send_now` can send all of it, which then needs no request.
  bool can_send_now(const Transfer& send);
  void send_now(const Transfer& send);

  /// A request is pending from `add` until it ends. `start` or `end` must follow at once.
  void add(Request& request);
  void start(Request& request);
  /// The message that a recv would match now, if any.
  std::optional<Received> peek(int source, std::int64_t tag);

  /// Moves what can be moved now, and returns whether anything did. Throws Error for a malformed packet.
  bool progress();
  /// Wakes the progress threads of the peers that a rendezvous of this rank's is waiting for.
  void ask_peers_for_progress();
  /// Whether a request is waiting for a device, which wakes nobody when it is done.
  bool awaits_device() const { return awaits_device_; }

  const IntrusiveList<Request>& pending() const { return pending_; }
  /// The requests that have ended, for the caller to take.
  IntrusiveList<Request>& ended() { return ended_; }

  /// Ends the receives that have no message yet.
  void cancel_unmatched(const std::exception_ptr& error);
  /// Ends all requests, and ignores all packets from now on.
  void fail(const std::exception_ptr& error);
  bool failed() const { return failed_; }
  void end(Request& request, std::exception_ptr error = nullptr);

 private:
  using Queue = IntrusiveList<Request>;

  struct Peer {
    int rank;
    Connection connection;

    // The stages of a send, in order. An eager one skips the middle two.
    Queue unsent{};
    Queue awaiting_cts{};
    Queue sending_data{};
    Queue awaiting_dispatch{};  // Until the network has taken the last packet.
    std::size_t credit_used = 0;

    // The stages of a recv that has matched an RTS.
    Queue cts_to_send{};
    Queue receiving_data{};
    std::size_t credit_to_return = 0;

    // While the fragments of an eager message arrive, one of these takes them.
    Request* eager_recv = nullptr;
    Unexpected* eager_unexpected = nullptr;

    std::list<std::pair<Packet, std::string>> control{};  // Proposals and answers that wait for room.
  };

  Peer& peer_of(int rank);
  bool note_device_answer(bool done);
  void leave_to_device(Request& request);
  bool end_device_transfers();

  // send.cpp
  bool may_send_eagerly(Peer& peer, std::size_t bytes) const;
  std::uint64_t send_eagerly(Peer& peer, const Transfer& send, ConstBytes message);
  bool is_credit_due(const Peer& peer) const;
  bool has_output(const Peer& peer) const;
  bool flush(Peer& peer);
  bool send_control(Peer& peer);
  bool send_cts(Peer& peer);
  bool start_send(Peer& peer);
  bool send_data(Peer& peer);
  ConstBytes next_bytes(Request& send, std::size_t limit);
  bool negotiate_route(Peer& peer, Request& send);

  // receive.cpp
  void post_recv(Request& recv);
  bool drain(Peer& peer);
  void receive(Peer& peer, const Packet& packet, ConstBytes payload);
  void receive_message(Peer& peer, const Packet& packet, ConstBytes payload);
  void receive_fragment(Peer& peer, ConstBytes payload);
  bool match(Request& recv, Peer& peer, const Packet& packet);
  bool fill(Request& recv, ConstBytes next, bool eager);

  /// What an eager message costs in credit: its data, and the receiver's bookkeeping.
  static std::size_t cost_of(std::size_t bytes) { return bytes + 128; }

  Setup setup_;
  std::size_t credit_limit_;  // That each peer has with this rank, and this rank with each peer.
  std::size_t least_owned_ = SIZE_MAX;
  std::optional<transport::EagerBuffers> network_;
  std::vector<std::unique_ptr<Peer>> peers_;  // Those on this host, and then the others as they are first met.
  std::vector<Peer*> by_rank_;
  std::size_t first_polled_ = 0;  // Takes turns, so that no local peer starves the others of receives from any source.

  Matcher matcher_;
  BlockMap<std::uint32_t, Request*> sends_by_id_;  // By the id of the RTS.
  std::uint32_t next_id_ = 0;
  std::uint64_t next_serial_ = 0;
  Queue pending_;
  Queue on_device_;
  Queue ended_;
  bool awaits_device_ = false;
  bool failed_ = false;
};

}  // namespace colligo::p2p
