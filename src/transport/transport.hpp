// The one interface behind which TCP, UCX and MPI move bytes. Plugins implement it, so it needs no other header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace colligo::transport {

/// The progress of one send or recv. It stays in place until it is no longer pending, or its transport is destroyed.
struct Request {
  enum class State : std::uint8_t { pending, done, broken };

  State state = State::pending;
  std::size_t bytes = 0;  ///< The length of the message that a recv got.
  std::string reason;     ///< Why it is broken: the peer cannot be reached, or its message was too long.
};

/// Reliable messages among a fixed set of peers, in order between each two. Nothing is sent to oneself.
///
/// Used by one thread at a time, though not always the same; different transports are used at once. No method waits
/// for a peer. Links open on first use. Requests change state only inside these methods. A transport need not notice
/// that a peer has died, and never ends the process.
class Transport {
 public:
  /// Longer buffers are cut into messages by the algorithms, so no transport meets a count beyond 31 bits.
  static constexpr std::size_t max_message = 16 << 20;

  /// Returns promptly, and no buffer or request is touched afterwards. Sends that are done still arrive.
  virtual ~Transport() = default;

  /// What peers need to reach this end: any bytes.
  virtual std::string address() = 0;

  /// Called once, before all below, with every peer's address. `self` is this end's place among them.
  virtual void connect(const std::vector<std::string>& addresses, int self) = 0;

  /// Done once `message` may be reused and will arrive without further calls on this end. It may be empty.
  virtual void send(int peer, std::span<const std::byte> message, Request& request) = 0;

  /// Takes the peer's next message, which may be shorter than `buffer`.
  virtual void recv(int peer, std::span<std::byte> buffer, Request& request) = 0;

  /// A peer whose next message has begun to arrive and has no recv, or -1.
  virtual int probe() = 0;

  /// Moves what can be moved now. Returns whether anything did.
  virtual bool progress() = 0;

  static constexpr int unsettled = -1;  ///< From `arm`: call `progress` again first.
  static constexpr int silent = -2;     ///< From `arm`: this transport cannot signal, so nap and then poll it.

  /// Before a sleep: a descriptor that becomes readable when `progress` or `probe` may have news. It may be polled
  /// while another thread uses the transport.
  virtual int arm() = 0;

  /// Whether this end knows that more may yet come from `peer`, even if its process has ended.
  virtual bool hears(int /*peer*/) { return false; }
};

}  // namespace colligo::transport
