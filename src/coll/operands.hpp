// The element type and the shapes that one rank's buffers give a collective.
#pragma once

#include <colligo/call.hpp>
#include <span>
#include <vector>

#include "util/metadata.hpp"
#include "util/shape.hpp"

namespace colligo::coll {

/// Whether a call's buffers might have a shape, a type name or a struct size. Cheap enough for every call.
inline bool may_have_metadata(const Call& call) {
  const auto on_side = [](const auto& blocks) {
    return blocks.flat.metadata != nullptr || blocks.flat.grain > 1 || !blocks.list.empty();
  };
  return on_side(call.input) || on_side(call.output);
}

/// The same call with nothing but dtypes and counts.
Call without_metadata(Call call);
std::vector<Call> without_metadata(std::span<const Call> calls);

/// A buffer of a call, or one block of it.
struct Operand {
  ConstBuffer array{};    ///< What the caller passed.
  std::size_t count = 0;  ///< Of the operand itself.
  bool is_cut = false;    ///< Whether it is only a block of `array`.
  /// Whether a block of one dimension is compared by its array's rows. Otherwise it counts as flat, so that flat inputs
  /// may be gathered in a matrix on one rank, and shaped ones concatenated on another.
  bool compares_rows = false;

  BlockShape shape() const;
  /// "shape (2, 3)", or "blocks cut from shape (4, 3)".
  std::string text() const { return (is_cut ? "blocks cut from shape " : "shape ") + shape_text(array); }
};

/// The operands of `call` on `rank`. The call's counts must be valid.
class Operands {
 public:
  Operands(const Call& call, int rank, int ranks)
      : call_(call), sides_(shape_of(call, rank)), rank_(rank), ranks_(ranks) {}

  /// The block of rank `block`, or the single buffer if that side has no blocks. Empty if the side is unused.
  Operand input(int block) const { return operand(call_.input, sides_.input, block); }
  Operand output(int block) const { return operand(call_.output, sides_.output, block); }

  /// Calls `visit` with each array that the caller passed.
  template <class Visit>
  void for_each_array(Visit visit) const {
    const auto on_side = [&](const auto& blocks, Side side) {
      if (side == Side::unused) return;
      if (!is_list(blocks)) return visit(blocks.flat);
      for (const auto& block : blocks.list) visit(block);
    };
    on_side(call_.input, sides_.input);
    on_side(call_.output, sides_.output);
  }

  /// The most exact of the buffers' types.
  ElementType type() const;

  /// Whether the call has neither lists nor counts, so that all of its blocks have one shape.
  bool uniform() const;
  /// For a uniform call: the operand that says most about that shape.
  Operand representative() const;

  /// What this rank sends to `peer`, and expects from it, in a gather, scatter or all_to_all.
  Operand sent(int peer) const;
  Operand expected(int peer) const;

 private:
  /// Whether the blocks are arrays of their own, and not cut from one.
  template <class Void>
  static bool is_list(const BasicBlocks<Void>& blocks) {
    return !blocks.list.empty() && blocks.flat.data == nullptr;
  }

  template <class Void>
  Operand operand(const BasicBlocks<Void>& blocks, Side side, int block) const {
    if (side == Side::unused) return {};
    if (side == Side::single) return {blocks.flat, blocks.flat.count};
    const ConstBuffer part = blocks.block(block, ranks_);
    if (is_list(blocks)) return {part, part.count};
    return {blocks.flat, part.count, true, call_.kind == Kind::reduce_scatter || call_.kind == Kind::all_to_all};
  }

  const Call& call_;
  Shape sides_;
  int rank_;
  int ranks_;
};

}  // namespace colligo::coll
