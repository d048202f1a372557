// What ranks compare to learn that they made the same call.
#pragma once

#include <colligo/call.hpp>
#include <cstdint>
#include <string>

namespace colligo::host {

/// Ranks agree if their digests are equal and their balances add up to zero.
struct Signature {
  std::uint64_t digest = 0;   ///< Of all that every rank knows.
  std::uint64_t balance = 0;  ///< Hashes of the counts that this rank sends, less those that it expects.
};

/// The signature of every call that was refused for its arguments.
inline constexpr Signature refused{};

/// Whether each count is known only to the two ranks that it concerns, and so goes into the balance.
constexpr bool has_private_counts(Kind kind) {
  return kind == Kind::gather || kind == Kind::scatter || kind == Kind::all_to_all;
}

/// Elements that pass between two ranks in a call with private counts.
struct Traffic {
  std::uint64_t sent = 0;
  std::uint64_t expected = 0;
};

Traffic traffic(const Call& call, int rank, int peer, int ranks);

Signature sign(const Call& call, int rank, int ranks);

/// The digest in words: "all_reduce float32[4096] sum".
std::string describe(const Call& call, int ranks);

}  // namespace colligo::host
