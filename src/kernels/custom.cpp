#include "kernels/custom.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "kernels/float_mode.hpp"

namespace colligo::kernels {
namespace {

constexpr std::size_t max_alignment = 32;
constexpr std::size_t block_capacity = 8 * max_element_size;

/// Evaluates the tree for one block at a time, so that the inner nodes stay in the first-level cache.
class Tree {
 public:
  Tree(const Reduction::Function& function, const Operands& operands)
      : function_(function),
        operands_(operands),
        // A type's alignment divides its size.
        alignment_(std::size_t{1} << std::countr_zero(function.element_size | max_alignment)) {}

  void reduce_block(std::size_t offset, std::size_t bytes) {
    offset_ = offset;
    bytes_ = bytes;
    std::byte* const out = operands_.out + offset;
    const std::byte* const result = node(operands_.sources, 0, aligned(out) ? out : scratch_[0].data());
    if (result != out) std::memcpy(out, result, bytes);
    if (operands_.copy != nullptr) std::memmove(operands_.copy + offset, out, bytes);
  }

 private:
  bool aligned(const std::byte* data) const { return (reinterpret_cast<std::uintptr_t>(data) & (alignment_ - 1)) == 0; }

  /// Reduces the current block of `leaves`, and returns a pointer to the result. That is `home`, except for a single
  /// aligned leaf, which is used in place. The `scratch_` buffers below index `level` are in use by the callers.
  const std::byte* node(std::span<const std::byte* const> leaves, std::size_t level, std::byte* home) {
    if (leaves.size() == 1) {
      const std::byte* const source = leaves[0] + offset_;
      return aligned(source) ? source : static_cast<std::byte*>(std::memcpy(home, source, bytes_));
    }
    const std::size_t split = std::bit_floor(leaves.size() - 1);
    const std::byte* const left = node(leaves.first(split), level, scratch_[level].data());
    const std::byte* const right = node(leaves.subspan(split), level + 1, scratch_[level + 1].data());
    function_.combine(left, right, home, bytes_ / function_.element_size);
    return home;
  }

  alignas(max_alignment) std::array<std::array<std::byte, block_capacity>, std::bit_width(max_sources)> scratch_;
  const Reduction::Function& function_;
  const Operands& operands_;
  std::size_t alignment_;
  std::size_t offset_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace

void reduce_custom(const Reduction::Function& function, const Operands& operands) {
  const StandardFloatMode mode;
  const std::size_t block = block_capacity - block_capacity % function.element_size;
  Tree tree(function, operands);
  for (std::size_t offset = 0; offset < operands.bytes; offset += block) {
    tree.reduce_block(offset, std::min(block, operands.bytes - offset));
  }
}

}  // namespace colligo::kernels
