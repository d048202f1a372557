#pragma once

#include <cstdint>
#include <string_view>

namespace colligo {

/// A 64-bit hash of a sequence of values. It guards against mistakes, not against attackers.
class Digest {
 public:
  constexpr Digest& add(std::uint64_t value) {
    // Each line is a bijection, so sequences that differ in one value never collide.
    state_ = (state_ ^ value) * 0x9e3779b97f4a7c15;
    state_ = (state_ ^ (state_ >> 32)) * 0xd6e8feb86659fd93;
    state_ ^= state_ >> 32;
    return *this;
  }

  constexpr Digest& add(std::string_view text) {
    for (const char letter : text) add(static_cast<unsigned char>(letter));
    return add(text.size());
  }

  constexpr std::uint64_t value() const { return state_; }

 private:
  std::uint64_t state_ = 0x636f6c6c69676f;
};

}  // namespace colligo
