// The store's protocol, after the handshake. Each request and each reply is a Header, a key and a value.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "bootstrap/entries.hpp"

namespace colligo::bootstrap::wire {

enum class Verb : std::uint32_t {
  set,
  add,   ///< Number: the amount, and in the reply the sum.
  get,   ///< Number: nanoseconds to wait for the key.
  wait,  ///< As get, but the reply has no value.
  done,
  not_yet,  ///< The key was not set in time.
  refused,  ///< Value: why.
};

struct Header {
  std::uint32_t id = 0;  ///< Pairs a reply with its request, as waits are answered out of order.
  Verb verb = Verb::set;
  std::uint32_t key_bytes = 0;
  std::uint32_t value_bytes = 0;
  std::int64_t number = 0;
};
static_assert(sizeof(Header) == 24 && std::endian::native == std::endian::little);

struct Message {
  std::uint32_t id = 0;
  Verb verb = Verb::set;
  std::int64_t number = 0;
  std::string key{};
  std::string value{};
};

inline void append(std::string& bytes, const Message& message) {
  const Header header{message.id, message.verb, static_cast<std::uint32_t>(message.key.size()),
                      static_cast<std::uint32_t>(message.value.size()), message.number};
  bytes.append(reinterpret_cast<const char*>(&header), sizeof header).append(message.key).append(message.value);
}

/// Thrown for bytes that violate this protocol.
struct Garbage {};

/// Cuts a stream of bytes into messages.
class Parser {
 public:
  void feed(std::string_view bytes) {
    bytes_.erase(0, std::exchange(taken_, 0));
    bytes_.append(bytes);
  }

  std::optional<Message> next() {
    const std::string_view rest = std::string_view(bytes_).substr(taken_);
    Header header;
    if (rest.size() < sizeof header) return std::nullopt;
    std::memcpy(&header, rest.data(), sizeof header);
    if (header.key_bytes > max_key_bytes || header.value_bytes > max_value_bytes) throw Garbage();
    const std::size_t total = sizeof header + header.key_bytes + header.value_bytes;
    if (rest.size() < total) return std::nullopt;
    taken_ += total;
    return Message{header.id, header.verb, header.number, std::string(rest.substr(sizeof header, header.key_bytes)),
                   std::string(rest.substr(sizeof header + header.key_bytes, header.value_bytes))};
  }

 private:
  std::string bytes_;
  std::size_t taken_ = 0;
};

}  // namespace colligo::bootstrap::wire
