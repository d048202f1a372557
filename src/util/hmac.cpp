#include "util/hmac.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

namespace colligo {
namespace {

using Word = std::uint32_t;
using State = std::array<Word, 8>;
__extension__ using Wide = unsigned __int128;

constexpr std::size_t block_bytes = 64;

/// SHA-256's constants: the first 32 bits of the fractions of the first primes' square or cube roots.
template <std::size_t Count>
constexpr std::array<Word, Count> root_fractions(int degree) {
  std::array<Word, Count> fractions{};
  Word prime = 1;
  for (Word& fraction : fractions) {
    for (Word divisor = 0; divisor != prime;) {
      for (++prime, divisor = 2; prime % divisor != 0;) ++divisor;
    }
    Wide root = 0;
    for (int bit = 35; bit >= 0; --bit) {
      const Wide guess = root | Wide{1} << bit;
      if (guess * guess * (degree == 3 ? guess : 1) <= Wide{prime} << (32 * degree)) root = guess;
    }
    fraction = static_cast<Word>(root);
  }
  return fractions;
}

void compress(State& state, std::string_view block) {
  using std::rotr;
  static constexpr auto constants = root_fractions<64>(3);
  std::array<Word, 64> schedule{};
  for (std::size_t i = 0; i < block_bytes; ++i) {
    schedule[i / 4] = schedule[i / 4] << 8 | static_cast<unsigned char>(block[i]);
  }
  for (std::size_t i = 16; i < schedule.size(); ++i) {
    const Word far = schedule[i - 15];
    const Word near = schedule[i - 2];
    schedule[i] = schedule[i - 16] + (rotr(far, 7) ^ rotr(far, 18) ^ far >> 3) + schedule[i - 7] +
                  (rotr(near, 17) ^ rotr(near, 19) ^ near >> 10);
  }
  State mixed = state;
  for (std::size_t i = 0; i < schedule.size(); ++i) {
    const auto [a, b, c, d, e, f, g, h] = mixed;
    const Word first = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) + constants[i] + schedule[i];
    const Word second = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    mixed = {first + second, a, b, c, d + first, e, f, g};
  }
  for (std::size_t i = 0; i < state.size(); ++i) state[i] += mixed[i];
}

void append_big_endian(std::string& text, std::uint64_t value, int bytes) {
  while (bytes-- > 0) text += static_cast<char>(value >> (8 * bytes));
}

std::string sha256(std::string text) {
  const std::uint64_t bits = 8 * text.size();
  text += '\x80';
  text.append((block_bytes - (text.size() + sizeof bits) % block_bytes) % block_bytes, '\0');
  append_big_endian(text, bits, sizeof bits);
  static constexpr State start = root_fractions<8>(2);
  State state = start;
  for (std::size_t at = 0; at < text.size(); at += block_bytes) compress(state, {&text[at], block_bytes});
  std::string digest;
  for (const Word word : state) append_big_endian(digest, word, sizeof word);
  return digest;
}

}  // namespace

std::string hmac(std::string_view key, std::string_view message) {
  std::string block = key.size() > block_bytes ? sha256(std::string(key)) : std::string(key);
  block.resize(block_bytes);
  const auto masked = [&](char mask) {
    std::string bytes = block;
    for (char& byte : bytes) byte = static_cast<char>(byte ^ mask);
    return bytes;
  };
  return sha256(masked(0x5c) + sha256(masked(0x36).append(message)));
}

std::string derive_token(std::string_view secret, std::string_view purpose) {
  std::string digits;
  for (const char byte : hmac(secret, purpose)) digits += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return digits;
}

bool same_secret(std::string_view offered, std::string_view secret) {
  unsigned difference = offered.size() != secret.size();
  for (std::size_t i = 0; i < std::min(offered.size(), secret.size()); ++i) difference |= offered[i] ^ secret[i];
  return difference == 0;
}

}  // namespace colligo
