#pragma once

#include <colligo/buffer.hpp>
#include <cstdint>

namespace colligo::p2p {

/// The header of everything that one rank's `Protocol` sends to another's. A payload may follow it.
struct Packet {
  enum class Type : std::uint8_t {
    eager,     ///< A short message, with all or the first part of its data.
    fragment,  ///< The next part of the last eager message.
    rts,       ///< Ready to send: announces a message whose data stays with the sender.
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
  };

  Type type = Type::eager;
  Dtype dtype = Dtype::bytes;
  bool described : 1 = false;     ///< Whether the last `describe` applies to this message.
  std::uint16_t source : 15 = 0;  ///< The sender's rank in the group. A job has at most 2^15.
  std::uint32_t context = 0;      ///< The id of the receiver's `Context` for the group.
  std::int64_t tag = 0;
  std::uint64_t bytes : 48 = 0;      ///< Of the whole message.
  std::uint64_t signature : 16 = 0;  ///< From the send's `Label`.

  static constexpr std::uint64_t max_bytes = (std::uint64_t{1} << 48) - 1;
};

static_assert(sizeof(Packet) == 24);

}  // namespace colligo::p2p
