#pragma once

#include <array>
#include <colligo/buffer.hpp>
#include <cstdint>

namespace colligo::p2p {

/// The header of everything that one rank's `Protocol` sends to another's. A payload may follow it.
struct Packet {
  enum class Type : std::uint8_t {
    eager,     ///< A short message, with all or the first part of its data.
    fragment,  ///< The next part of the last eager message.
    rts,       ///< Ready to send: announces a message whose data stays with the sender. Its payload, if it has
               ///< one, is a `shm::RemoteBuffer`.
    cts,       ///< Clear to send: asks for the data of RTS number `bytes`. Its payload is from `DeviceBuffer::invite`.
    data,      ///< The next bytes for the oldest CTS that has not got all of its own.
    credit,    ///< Returns `bytes` of credit, for eager messages that have been received.
    propose,   ///< In place of `data`, asks to move that message through a vendor's library.
    answer,    ///< Accepts the proposal if `bytes` is 1, and declines it if 0.
    describe,  ///< Its payload is the `Description` of the later messages that are `described`.
    ping,      ///< Belongs to no context. Asks for a `pong` with the same `bytes`.
    pong,      ///< Answers a `ping`, and shows that its sender's earlier packets have all arrived.
    revoke,    ///< Asks to withdraw RTS number `bytes`, which had this `tag`. Ignored if a recv has matched that.
    revoked,   ///< Answers RTS number `bytes` in place of a CTS.
    read_progress,  ///< The receiver has read `tag` bytes of RTS number `bytes` from the sender's memory.
  };

  Type type = Type::eager;
  Dtype dtype = Dtype::bytes;
  bool described = false;     ///< Whether the last `describe` applies to this message.
  std::uint16_t source = 0;   ///< The sender's rank in the group. A job has at most 2^15.
  std::uint32_t context = 0;  ///< The id of the receiver's `Context` for the group.
  std::int64_t tag = 0;
  std::uint64_t bytes = 0;      ///< Of the whole message, up to `max_bytes`.
  std::uint16_t signature = 0;  ///< From the send's `Label`.

  static constexpr std::uint64_t max_bytes = (std::uint64_t{1} << 48) - 1;

  /// The header as it travels. Shifts build it in registers, whereas bit-fields would go through memory.
  using Encoded = std::array<std::uint64_t, 3>;

  Encoded encode() const {
    const auto at = [](auto field, int bit) { return static_cast<std::uint64_t>(field) << bit; };
    return {at(type, 0) | at(dtype, 8) | at(described, 16) | at(source, 17) | at(context, 32), at(tag, 0),
            at(bytes, 0) | at(signature, 48)};
  }

  static Packet decode(const Encoded& words) {
    return {.type = static_cast<Type>(words[0] & 0xff),
            .dtype = static_cast<Dtype>(words[0] >> 8 & 0xff),
            .described = (words[0] >> 16 & 1) != 0,
            .source = static_cast<std::uint16_t>(words[0] >> 17 & 0x7fff),
            .context = static_cast<std::uint32_t>(words[0] >> 32),
            .tag = static_cast<std::int64_t>(words[1]),
            .bytes = words[2] & max_bytes,
            .signature = static_cast<std::uint16_t>(words[2] >> 48)};
  }
};

}  // namespace colligo::p2p
