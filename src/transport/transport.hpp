// The common interface of the TCP, UCX and MPI transports. Plugins implement it, so it includes no other Colligo
// header.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace colligo::transport {

/// The state of one send or recv. It must not be moved or freed while it is pending, unless its transport is destroyed.
struct Request {
  enum class State : std::uint8_t { pending, done, broken };

  State state = State::pending;
  std::size_t bytes = 0;  ///< The length of the message that a recv got.
  std::string reason;     ///< Why it is broken: the peer cannot be reached, or its message was too long.
};

/// Reliable messages among a fixed set of peers, ordered between each pair. A peer never sends to itself.
///
/// Used by one thread at a time, though not always the same one; different transports may be used concurrently. No
/// method but `sleep` and `linger` waits for a peer. Connections open on first use. Requests change state only inside
/// these methods. A transport need not notice that a peer has died, and never ends the process.
class Transport {
 public:
  /// Longer buffers are cut into messages by the algorithms, so no transport meets a count beyond 31 bits.
  static constexpr std::size_t max_message = 16 << 20;

  /// Returns promptly, and no buffer or request is touched afterwards. Sends that are done still arrive.
  virtual ~Transport() = default;

  /// This endpoint's address, as opaque bytes for the peers' `connect`.
  virtual std::string address() = 0;

  /// Called once, before any method below, with every peer's address. `self` is this endpoint's index in `addresses`.
  virtual void connect(const std::vector<std::string>& addresses, int self) = 0;

  /// `request` is done once `message` may be reused and will arrive without further calls here. `message` may be empty.
  virtual void send(int peer, std::span<const std::byte> message, Request& request) = 0;

  /// Receives the peer's next message, which may be shorter than `buffer`.
  virtual void recv(int peer, std::span<std::byte> buffer, Request& request) = 0;

  /// Returns a peer whose next message has begun to arrive but has no recv posted, or -1.
  virtual int probe() = 0;

  /// Advances all transfers as far as possible without blocking. Returns whether any advanced.
  virtual bool progress() = 0;

  static constexpr int unsettled = -1;  ///< From `arm`: call `progress` again first.
  static constexpr int silent = -2;     ///< From `arm`: there is no descriptor, so sleep briefly and poll again.
  static constexpr int several = -3;    ///< From `arm`: there are several descriptors, so call `sleep`.

  /// Call before sleeping. Returns a descriptor that becomes readable when `progress` or `probe` may have work, or one
  /// of the constants above. The descriptor may be polled while another thread uses the transport.
  virtual int arm() = 0;

  /// After `arm` has returned `several`: sleeps until `progress` may have work, for at most `limit`.
  virtual void sleep(std::chrono::nanoseconds /*limit*/) {}

  /// Call before destroying a transport whose peers will receive all that it has sent. May wait briefly for that data
  /// to leave this host, if the end of the process could otherwise discard it.
  virtual void linger() {}

  /// After a send to `peer` has broken, and so all pending ones: has the next send make a new connection. Returns false
  /// if the transport cannot.
  virtual bool reconnect(int /*peer*/) { return false; }

  /// Whether data from `peer` may still be in flight, even if its process has ended. False if the transport cannot
  /// tell.
  virtual bool hears(int /*peer*/) { return false; }

  /// The shortest time that the way to `peer` and back has taken. Empty if the transport cannot tell.
  virtual std::optional<std::chrono::nanoseconds> round_trip(int /*peer*/) { return std::nullopt; }
};

}  // namespace colligo::transport
