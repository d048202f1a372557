// Byte spans over buffers, and helpers to slice and copy them.
#pragma once

#include <algorithm>
#include <colligo/buffer.hpp>
#include <colligo/error.hpp>
#include <cstring>
#include <memory>
#include <span>

namespace colligo {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

constexpr std::size_t round_up(std::size_t value, std::size_t unit) { return (value + unit - 1) / unit * unit; }

inline Bytes bytes_of(const Buffer& buffer) { return {static_cast<std::byte*>(buffer.data), buffer.size_bytes()}; }

inline ConstBytes bytes_of(const ConstBuffer& buffer) {
  return {static_cast<const std::byte*>(buffer.data), buffer.size_bytes()};
}

/// Up to `length` bytes of `all`, from `at`.
template <class Byte>
std::span<Byte> window(std::span<Byte> all, std::size_t at, std::size_t length) {
  return at < all.size() ? all.subspan(at, std::min(length, all.size() - at)) : std::span<Byte>();
}

/// Copies, unless the bytes are in place already.
inline void put(std::byte* to, ConstBytes from) {
  if (!from.empty() && to != from.data()) std::memcpy(to, from.data(), from.size());
}

inline void get(Bytes to, const std::byte* from) { put(to.data(), {from, to.size()}); }

[[noreturn, gnu::cold, gnu::noinline]] inline void reject_malformed_message() {
  throw Error("a malformed message came from another rank");
}

/// Validates a length or number received from a peer: throws Error unless `condition` holds.
inline void check_wire(bool condition) {
  if (!condition) reject_malformed_message();
}

/// A reusable buffer that grows to the largest size requested. It is not initialised, so unused pages stay untouched.
class Scratch {
 public:
  /// Returns `size` bytes. The previous contents are lost if the buffer has to grow.
  Bytes take(std::size_t size) {
    if (size > capacity_) {
      data_ = std::make_unique_for_overwrite<std::byte[]>(size);
      capacity_ = size;
    }
    return {data_.get(), size};
  }

 private:
  std::unique_ptr<std::byte[]> data_;
  std::size_t capacity_ = 0;
};

}  // namespace colligo
