// A message's element size, element type name and shape, which the receiver compares with its buffer's.
#pragma once

#include <colligo/buffer.hpp>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "p2p/packet.hpp"

namespace colligo::p2p {

/// A copy of a buffer's grain and metadata. A sender writes it in a `describe` packet only when it differs from the
/// last one that it sent to that peer, so a loop of similar messages sends it once.
struct Description {
  /// Whether messages from `buffer` need a description.
  static bool is_needed(const Buffer& buffer) { return buffer.metadata != nullptr || buffer.grain > 1; }
  static Description of(const Buffer& buffer);
  bool describes(const Buffer& buffer) const;

  /// The payload of a `describe` packet. It fits any ring, because it leaves out dimensions of 1 and shortens the type.
  std::string encode() const;
  /// Throws Error if `payload` is malformed.
  static std::shared_ptr<const Description> decode(std::string_view payload);
  static auto fields(auto& self) { return std::tie(self.grain, self.shape, self.type); }

  std::uint32_t grain = 1;
  std::vector<std::int64_t> shape{};
  std::string type{};
};

/// Why `buffer` cannot take the message that begins with `packet`, as in "is int32, but the buffer is float32". Empty
/// if it can. `description` is null for a message without one. A message may fill just the first rows of a buffer.
std::string why_it_does_not_fit(const Buffer& buffer, const Packet& packet, const Description* description);

}  // namespace colligo::p2p
