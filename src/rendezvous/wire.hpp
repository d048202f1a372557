// The store's protocol. Each request and each reply is a Header, a key and a value.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "rendezvous/entries.hpp"

namespace colligo::rendezvous::wire {

/// The id of the hello and of its reply: "clg" and the protocol's version.
inline constexpr std::uint32_t hello_id = 0x01'67'6c'63;

enum class Verb : std::uint32_t {
  hello,  ///< First on a connection. Key: the token. Number: the rank claimed, or -1. Value: "JOB\nWHO".
  set,
  add,   ///< Number: the amount, and in the reply the sum.
  get,   ///< Number: nanoseconds to wait for the key.
  wait,  ///< As get, but the reply has no value.
  done,
  not_yet,    ///< The key was not set in time, or the hello should be repeated later.
  refused,    ///< Value: why.
  other_job,  ///< Answers a hello that was meant for another store.
};

struct Header {
  std::uint32_t id = 0;  ///< Pairs a reply with its request, as waits are answered out of order.
  Verb verb = Verb::hello;
  std::uint32_t key_bytes = 0;
  std::uint32_t value_bytes = 0;
  std::int64_t number = 0;
};
static_assert(sizeof(Header) == 24 && std::endian::native == std::endian::little);

struct Message {
  std::uint32_t id = 0;
  Verb verb = Verb::hello;
  std::int64_t number = 0;
  std::string key{};
  std::string value{};
};

inline void append(std::string& bytes, const Message& message) {
  const Header header{message.id, message.verb, static_cast<std::uint32_t>(message.key.size()),
                      static_cast<std::uint32_t>(message.value.size()), message.number};
  bytes.append(reinterpret_cast<const char*>(&header), sizeof header).append(message.key).append(message.value);
}

/// Thrown at bytes that are not this protocol.
struct Garbage {};

/// Cuts a stream of bytes into messages. The first must be a hello or its reply, and small.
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
    if ((first_ && header.id != hello_id) || header.key_bytes > max_key_bytes ||
        header.value_bytes > (first_ ? max_key_bytes : max_value_bytes)) {
      throw Garbage();
    }
    const std::size_t total = sizeof header + header.key_bytes + header.value_bytes;
    if (rest.size() < total) return std::nullopt;
    taken_ += total;
    first_ = false;
    return Message{header.id, header.verb, header.number, std::string(rest.substr(sizeof header, header.key_bytes)),
                   std::string(rest.substr(sizeof header + header.key_bytes, header.value_bytes))};
  }

 private:
  std::string bytes_;
  std::size_t taken_ = 0;
  bool first_ = true;
};

}  // namespace colligo::rendezvous::wire
