// The built-in reductions, compiled once for each instruction set.
#pragma once

#include <array>
#include <string_view>

#include "kernels/reduce.hpp"

namespace colligo::kernels {

/// Reduces as many whole vectors as there are from byte `first` on, and returns where it stopped.
using Kernel = std::size_t (*)(const Operands& operands, std::size_t first);

inline constexpr std::size_t dtype_count = static_cast<std::size_t>(Dtype::complex128) + 1;
inline constexpr std::size_t built_in_op_count = static_cast<std::size_t>(Op::custom);

/// By dtype, then op. Null where the dtype lacks the op, and for avg of integers, which uses the kernel for sum.
using KernelTable = std::array<std::array<Kernel, built_in_op_count>, dtype_count>;

/// Between a 16-bit float and float32. `Operands::bytes` counts the narrow side.
struct Conversions {
  Kernel widen;
  Kernel narrow;
};

struct Target {
  std::string_view name;
  std::size_t vector_bytes;
  const KernelTable* kernels;
  Conversions float16;
  Conversions bfloat16;
  Kernel stream;  ///< Copies the one source with non-temporal stores. The output must be aligned to a cache line.

  Kernel kernel(Dtype dtype, Op op) const {
    return (*kernels)[static_cast<std::size_t>(dtype)][static_cast<std::size_t>(op)];
  }
};

/// The targets that this processor runs, widest first. The last is scalar.
std::span<const Target> find_targets();

/// `reduce` for a built-in op. Each of `targets` reduces as many whole vectors as it can and leaves the tail to the
/// next, so no kernel handles a partial vector. All targets give the same bits. The last of `targets` must be scalar.
void reduce_on(std::span<const Target> targets, Dtype dtype, Op op, const Operands& operands);

void convert(Dtype dtype, Kernel Conversions::*direction, const Operands& operands);

}  // namespace colligo::kernels
