// What ranks compare to learn that they made the same call.
#pragma once

#include <colligo/call.hpp>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>

namespace colligo::coll {

/// Ranks agree if their digests are equal and their count checksums add up to zero.
///
/// It also covers element types and shapes. Those can match without being equal, as a flat buffer matches any shape, so
/// signatures that differ do not prove a mismatch: `confirm_mismatch` decides.
struct Signature {
  std::uint64_t digest = 0;          ///< A hash of the arguments that must be equal on all ranks.
  std::uint64_t count_checksum = 0;  ///< The sum of hashes of the blocks sent, minus that of the blocks expected.

  bool operator==(const Signature&) const = default;
};

/// The signature of every call that was refused for its arguments.
inline constexpr Signature refused{};

/// Replaces the next call's signature, once. The first call of a coalesced list compares the whole list's signature.
class SignatureOverride {
 public:
  void set(Signature signature) { signature_ = signature; }
  Signature take_or(Signature own) { return signature_ ? *std::exchange(signature_, std::nullopt) : own; }

 private:
  std::optional<Signature> signature_;
};

/// Whether each count is known only to the two ranks that it concerns, and so goes into the count checksum.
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
/// Covers each of a coalesced list's calls, and their order.
Signature sign(std::span<const Call> calls, int rank, int ranks);

/// The digest in words: "all_reduce float32[4096] sum".
std::string describe(const Call& call, int ranks);
/// "coalesced, 2 calls: barrier; all_reduce int8[3] max". It leaves out the calls that would start beyond `limit`.
std::string describe(std::span<const Call> calls, int ranks, std::size_t limit);

}  // namespace colligo::coll
