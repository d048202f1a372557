// Element-wise reduction of several arrays in one pass. Knows nothing of ranks.
#pragma once

#include <colligo/reduction.hpp>
#include <cstddef>
#include <span>

namespace colligo::kernels {

inline constexpr std::size_t max_sources = 1024;
inline constexpr std::size_t max_element_size = 256;

/// Whether `dtype` has the built-in operation `op`. Every dtype has `Op::custom`.
bool supports(Dtype dtype, Op op);

struct Operands {
  std::span<const std::byte* const> sources;  ///< 1 to `max_sources` arrays, the leaves of the tree in order.
  const double* factors = nullptr;            ///< For `Op::premul_sum`: one for each source.
  std::byte* out = nullptr;                   ///< May be one of the sources, but may not partly overlap one.
  std::byte* copy = nullptr;                  ///< If not null, also receives the result. May overlap as `out` may.
  std::size_t bytes = 0;                      ///< Of each array: a whole number of elements, at any alignment.
  std::size_t divisor = 0;                    ///< For `Op::avg`, instead of the number of sources.
};

/// Combines the sources along a pairwise tree that splits at the largest power of two below their count.
/// 16-bit floats accumulate in float32, avg divides last, and then comes one rounding, to nearest even. The bits
/// depend on neither the instruction set nor the caller's floating-point mode.
void reduce(Dtype dtype, const Reduction& reduction, const Operands& operands);

/// Copies with non-temporal stores where the processor has them, so that `to` is neither read first nor cached.
void stream(std::byte* to, std::span<const std::byte> from);

}  // namespace colligo::kernels
