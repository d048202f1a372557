#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "util/bytes.hpp"

namespace colligo::p2p {

/// The buffer of a send or recv in memory that the host cannot touch. The message engine calls it under its lock, on
/// any thread, and polls it: no method waits for the caller's stream or for a peer. Throwing fails the group.
class DeviceBuffer {
 public:
  /// Waits until the device has stopped using the buffer.
  virtual ~DeviceBuffer() = default;

  /// Whether the caller's stream has finished the work that it had when the call was made.
  virtual bool ready() = 0;
  /// Whether all that was written, or that the vendor's library is moving, has arrived.
  virtual bool finished() = 0;

  /// Gives the device its whole timeout again, because nobody has waited for the message so far.
  virtual void restart_timeout() {}

  /// Some of the bytes from `at` on, in host memory; none while they are on their way. `at` never goes back. A message
  /// that can go eagerly comes whole.
  virtual ConstBytes read(std::size_t at) = 0;
  /// Takes the next bytes of a long message. The buffer is `ready`.
  virtual void write(ConstBytes next) = 0;
  /// Takes the next bytes of an eager message, at any time, and keeps them until the buffer is `ready`.
  virtual void write_when_ready(ConstBytes next) = 0;

  // A long message between two devices may go through their vendor's library instead. Once both buffers are `ready`,
  // the ranks settle that with the following, in this order. They exchange payloads that are opaque to the engine.

  /// The receiver's payload, which goes with its CTS. Empty if the message must go through the host.
  virtual std::string invite(std::size_t bytes) = 0;
  /// The sender's payload: empty if it cannot launch yet, and nothing if the message is to go through the host after
  /// all.
  virtual std::optional<std::string> propose(int destination, std::string_view invitation) = 0;
  /// Whether the receiver has started the transfer. If it has not, the sender may propose again.
  virtual bool accept(int source, std::size_t bytes, std::string_view proposal) = 0;
  /// Tells the sender the answer. If that is yes, it starts the transfer too.
  virtual void answered(bool accepted) = 0;
};

}  // namespace colligo::p2p
