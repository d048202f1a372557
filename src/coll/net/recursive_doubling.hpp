// The communication schedule of `SignatureExchange`, which starts every collective across hosts.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

namespace colligo::coll {

struct Move {
  enum class Type : std::uint8_t {
    merge_left,   ///< Swap values with the peer; the peer's is the left operand.
    merge_right,  ///< The same; the peer's is the right operand.
    take,         ///< Receive the peer's value, which replaces this one's. The peer does a `give`.
    give,
  };

  Type type;
  int peer;
};

/// Returns the moves of participant `self` in an all-reduce among `count` participants. Values are merged in the order
/// of the fixed reduction tree in docs/api.md, such as ((0+1)+(2+3))+4.
///
/// This is recursive doubling, except where the right half of a block is short. The usual remedy, folding the extra
/// participants in first, would change the tree. Instead, those in the left half that had a partner forward the result
/// to those that had none: with 3 participants, 0 merges with 1, then with 2, and then gives the result to 1. Every
/// peer differs from `self` in one bit. There are log2(count) rounds for a power of two, and under twice that
/// otherwise.
inline std::vector<Move> recursive_doubling(int self, int count) {
  std::vector<Move> moves;
  for (int half = 1; half < count; half *= 2) {
    const int first = self / (2 * half) * (2 * half);
    const int partnered = std::min(half, count - first - half);
    const int place = self - first;
    if (partnered <= 0) continue;
    if (place >= half) {
      moves.push_back({Move::Type::merge_left, self - half});
      continue;
    }
    const int top_bit = static_cast<int>(std::bit_floor(static_cast<unsigned>(place)));
    moves.push_back(place < partnered ? Move{Move::Type::merge_right, self + half}
                                      : Move{Move::Type::take, self - top_bit});
    for (int step = std::max(1, 2 * top_bit); step < half; step *= 2) {
      if (place + step >= partnered) moves.push_back({Move::Type::give, self + step});
    }
  }
  return moves;
}

}  // namespace colligo::coll
