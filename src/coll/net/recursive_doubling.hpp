// The peer arithmetic of the exchange that opens every collective across hosts.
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
    take,         ///< Replace the value with the peer's.
    give,
  };

  Type type;
  int peer;
};

/// The moves after which each of `count` parties holds all their values, merged along the contract's tree.
///
/// This is recursive doubling, except where the right half of a block is short. The usual remedy, folding the odd
/// parties in first, would change the tree; instead those on the left who had a partner pass the result on to those
/// who had none. All peers differ from `self` in one bit, and the rounds number log2(count) for a power of two and
/// under twice that otherwise.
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
