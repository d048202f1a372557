// The store's protocol, after the handshake. Each request and each reply is one packed `Message` on a `FramedSocket`.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>

#include "bootstrap/entries.hpp"

namespace colligo::bootstrap::wire {

enum class Verb : std::uint8_t {
  set,
  add,   ///< Number: the amount, and in the reply the sum.
  get,   ///< Number: nanoseconds to wait for the key.
  wait,  ///< As get, but the reply has no value.
  done,
  not_yet,  ///< The key was not set in time.
  refused,  ///< Value: why.
  get_all,  ///< Value: the packed keys, and in the reply the values of as many of the first keys as fit. Never waits.
};

struct Message {
  std::uint32_t id = 0;  ///< Pairs a reply with its request, as waits are answered out of order.
  Verb verb = Verb::set;
  std::int64_t number = 0;
  std::string key{};
  std::string value{};

  static auto fields(auto& self) { return std::tie(self.id, self.verb, self.number, self.key, self.value); }
};

/// The most bytes that packing a list adds to each key or value in it.
inline constexpr std::size_t max_item_overhead = 8;

inline constexpr std::size_t max_message_bytes = max_key_bytes + max_value_bytes + 32;

}  // namespace colligo::bootstrap::wire
