#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>

#include "transport/transport.hpp"

namespace colligo::transport {

/// Sends and receives unexpected messages over a `Transport`, through bounce buffers that this class owns. Used by one
/// thread at a time.
class EagerBuffers {
 public:
  using Reader = std::function<void(int peer, std::span<const std::byte> message_buffer)>;

  EagerBuffers(std::unique_ptr<Transport> transport, std::size_t max_length)
      : max_length_(max_length), transport_(std::move(transport)) {}

  Transport& transport() const { return *transport_; }

  /// Whether another message may be queued for `peer` within `max_outgoing_bytes`. Always true if none is queued for
  /// `peer`, so a slow peer cannot block sends to the others.
  bool has_room(int peer) { return peers_[peer].outgoing.empty() || outgoing_bytes_ < max_outgoing_bytes; }

  /// Sends `length` bytes that `fill` writes. Returns the message's sequence number for `peer`, counted from 1.
  std::uint64_t post(int peer, std::size_t length, const std::function<void(std::byte*)>& fill);

  /// How many of the messages posted to `peer` will arrive even if this process ends now.
  std::uint64_t dispatched(int peer) { return peers_[peer].dispatched; }

  /// Keeps a recv posted for `peer` from now on, so that `recv_error` reports when the connection ends.
  void watch(int peer) { peers_[peer].watched = true; }

  /// Why sending to, or receiving from, `peer` has failed. Empty if it has not.
  const std::string& send_error(int peer) { return peers_[peer].send_error; }
  const std::string& recv_error(int peer) { return peers_[peer].recv_error; }

  /// After a `send_error`: see `Transport::reconnect`. Messages posted before it may have been lost.
  bool reconnect(int peer);

  /// Progresses the transport, and calls `read` for each message that has arrived. Returns whether anything happened.
  bool progress(const Reader& read);

 private:
  static constexpr std::size_t max_outgoing_bytes = 512 << 10;

  struct EagerBuffer {
    explicit EagerBuffer(std::size_t size) : data(std::make_unique_for_overwrite<std::byte[]>(size)), length(size) {}

    std::unique_ptr<std::byte[]> data;
    std::size_t length;
    Request request;
  };

  struct Peer {
    std::deque<EagerBuffer> outgoing;
    std::unique_ptr<EagerBuffer> incoming;
    std::uint64_t posted = 0;
    std::uint64_t dispatched = 0;
    bool watched = false;
    std::string send_error, recv_error;
  };

  bool reap(Peer& peer);
  void expect(int index, Peer& peer);

  std::size_t max_length_;
  std::size_t outgoing_bytes_ = 0;
  std::map<int, Peer> peers_;
  std::unique_ptr<Transport> transport_;  // Declared last, so it is destroyed before the buffers that it uses.
};

}  // namespace colligo::transport
