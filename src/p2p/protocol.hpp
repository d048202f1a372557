#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "p2p/context.hpp"
#include "transport/shm/tuning.hpp"

namespace colligo::p2p {

/// The eager and rendezvous protocols of one rank, for all of its groups. One thread at a time; it never waits or reads
/// a clock.
///
/// A short message is sent eagerly: its data travels at once, and the receiver keeps a copy if no recv is posted. The
/// sender pays for that memory with credit, which the receiver returns in batches. A long message, or a short one
/// without credit, goes by rendezvous: the sender announces it with an RTS, and sends the data when a recv has matched
/// it and answered with a CTS. So a receiver sees every message in order, but holds a bounded amount of data.
///
/// The data of a rendezvous is copied twice, by the sender into the connection and by the receiver out of it. If either
/// rank has other messages to copy, a local receiver instead reads a very long message from the sender's memory, and
/// reports how far it has got. If that read fails, it sends a CTS after all.
///
/// A packet never waits in its connection for a recv, so one group's packets hold up another's only while they are
/// copied. An error while serving a context fails that context alone, and its later packets are dropped.
class Protocol {
 public:
  struct Setup {
    int rank;  ///< In the job.
    int size;
    std::vector<int> locals;  ///< The job's ranks on this host, by their place in `layout`.
    shm::RingLayout layout;
  };

  explicit Protocol(const Setup& setup);

  /// The way to ranks on other hosts.
  std::optional<transport::EagerBuffers>& network() { return network_; }
  Connection& connection(int in_job);
  void tune(const shm::Tuning& tuning) { tuning_ = tuning; }

  /// Gives `context` an id, and accepts packets for it until `close`. No request may be pending at `close`.
  void open(Context& context);
  void close(Context& context);
  /// Takes the ids of all members' contexts, by rank. It comes before the first request. If the connection to a
  /// member has broken, makes a new one, and fails the contexts that may have lost packets on the old one.
  void connect(Context& context, std::vector<std::uint32_t> ids);
  const std::unordered_map<std::uint32_t, Context*>& contexts() const { return contexts_; }

  /// Returns the destination if `send_now` can write the whole message, which then needs no request, and otherwise
  /// null. May send the message's description ahead.
  Peer* can_send_now(Context& context, const Transfer& send);
  void send_now(Peer& peer, const Transfer& send) const;

  /// A request is pending from `add` until it ends. `start` or `end` must follow at once.
  void add(Context& context, Request& request);
  void start(Request& request);
  /// The message that a recv would match now, if any.
  static std::optional<Received> peek(Context& context, int source, std::int64_t tag);
  /// The same, but reserves the message if `probe` asks for that.
  static std::optional<Received> try_probe(Context& context, const Transfer& probe);

  /// Moves what can be moved now, and returns whether anything did. Throws Error if a connection is corrupt.
  [[gnu::noinline]] bool progress();
  /// Wakes the progress threads of the peers that a request of this rank's is waiting for.
  void ask_peers_for_progress();
  /// Whether a request is waiting for a device, which wakes nobody when it is done.
  bool awaits_device() const { return awaits_device_; }

  bool has_pending() const { return pending_count_ > 0; }
  /// The requests that have ended, for the caller to take.
  IntrusiveList<Request>& ended() { return ended_; }

  /// Ends the context's receives that have no message yet.
  void cancel_unmatched(Context& context, const std::exception_ptr& error);
  /// Ends `request` with `error` unless it has been matched. For a send that has been announced, only its receiver
  /// knows that, so the send ends when that has answered.
  void cancel(Request& request, const std::exception_ptr& error);
  /// Ends all its requests, and drops its packets from now on.
  [[gnu::noinline]] void fail(Context& context, const std::exception_ptr& error);
  void end(Request& request, std::exception_ptr error = nullptr);

  /// Returns `action()`. If that throws, fails `context` and returns true.
  template <class Action>
  bool serve(Context& context, Action action) {
    try {
      return action();
    } catch (const std::exception& error) {
      abort(context, error.what());
      return true;
    }
  }

 private:
  using Queue = IntrusiveList<Request>;

  [[gnu::cold, gnu::noinline]] void abort(Context& context, const char* why);
  Peer& peer_of(Context& context, int rank);
  [[gnu::noinline]] Peer& add_peer(Context& context, int rank);
  [[gnu::noinline]] bool read_network();
  void reconnect(int in_job);
  [[gnu::noinline]] bool flush_all();
  bool note_device_answer(bool done);
  [[gnu::noinline]] void leave_to_device(Request& request);
  [[gnu::noinline]] bool end_device_transfers();

  // send.cpp
  static bool may_send_eagerly(const Peer& peer, const Transfer& send, std::size_t bytes);
  static bool describe(Peer& peer, const Buffer& buffer);
  std::size_t fragment_size(const Peer& peer, std::size_t bytes) const;
  std::uint64_t send_eagerly(Peer& peer, const Transfer& send, ConstBytes message) const;
  static bool is_credit_due(const Peer& peer);
  static bool has_output(const Peer& peer);
  [[gnu::noinline]] bool flush(Peer& peer);
  static bool send_control(Peer& peer);
  bool send_cts(Peer& peer);
  bool prefers_single_copy(const Peer& peer, const Request& recv) const;
  bool read_from_sender(Peer& peer);
  bool start_send(Peer& peer);
  bool send_data(Peer& peer);
  ConstBytes next_bytes(Request& send, std::size_t limit);
  bool negotiate_route(Peer& peer, Request& send);

  // receive.cpp
  void post_recv(Request& recv);
  [[gnu::noinline]] void take_unexpected(Request& recv, Unexpected* message);
  bool drain(Connection& connection);
  void dispatch(Connection& connection, const Packet& packet, ConstBytes payload);
  [[gnu::noinline]] Context* find_context(Connection& connection, const Packet& packet);
  [[gnu::noinline]] void receive_other(Peer& peer, const Packet& packet, ConstBytes payload);
  void receive_message(Peer& peer, const Packet& packet, ConstBytes payload);
  [[gnu::noinline]] void keep_unexpected(Peer& peer, const Packet& packet, ConstBytes payload, const Rts& rts,
                                         Request* probe);
  [[gnu::noinline]] void revoke(Peer& peer, const Packet& packet);
  [[gnu::noinline]] void receive_fragment(Peer& peer, ConstBytes payload);
  bool match(Request& recv, Peer& peer, const Packet& packet, const Description* description, const Rts& rts);
  [[gnu::noinline]] bool reject_if_incompatible(Request& recv, const Peer& peer, const Packet& packet,
                                                const Description* description);
  bool fill(Request& recv, ConstBytes next, bool eager);

  /// What an eager message costs in credit: its data, and the receiver's bookkeeping.
  static std::size_t cost_of(std::size_t bytes) { return bytes + 128; }

  std::size_t ring_cells_;
  shm::Tuning tuning_{};
  std::optional<transport::EagerBuffers> network_;
  std::vector<std::unique_ptr<Connection>> connections_;  // By rank in the job. To other hosts, null until first used.
  std::vector<Connection*> locals_;
  std::size_t first_polled_ = 0;  // Takes turns, so that no local peer starves the others of receives from any source.

  std::unordered_map<std::uint32_t, Context*> contexts_;
  Context* recent_ = nullptr;  // The context of the last packet, which spares most packets the lookup.
  std::uint32_t last_id_ = 0;

  IntrusiveList<Peer> active_;  // Includes every peer that has output, or a rendezvous under way.
  std::size_t pending_count_ = 0;
  std::uint64_t next_serial_ = 0;
  Queue on_device_;
  Queue ended_;
  bool awaits_device_ = false;
};

}  // namespace colligo::p2p
