#pragma once

#include "kernels/reduce.hpp"
#include "util/bytes.hpp"

namespace colligo::kernels {

/// Splits a reduction into stages, so that partial results can be sent between ranks. `lift` turns each input into a
/// partial result, by widening 16-bit floats and applying premul_sum's factor. `fold` combines partial results.
/// `finish` divides for avg and narrows again. The result is bit-identical to one `reduce` over the same tree.
class Accumulation {
 public:
  /// `leaves` is the number of values in the whole tree.
  Accumulation(Dtype dtype, const Reduction& reduction, std::size_t leaves);

  /// The dtype of partial results, and the operation that combines them.
  Dtype dtype() const { return widens_ ? Dtype::float32 : dtype_; }
  const Reduction& operation() const { return operation_; }

  /// The bytes that partial results take for this many bytes of values.
  std::size_t wide(std::size_t bytes) const { return widens_ ? 2 * bytes : bytes; }

  /// Whether `lift` does more than copy.
  bool lifts() const { return widens_ || op_ == Op::premul_sum; }

  void lift(ConstBytes values, std::byte* partial) const;

  /// Combines the partial results of adjacent subtrees, at most `max_sources` of them. `out` may be one of `partials`.
  void fold(std::span<const std::byte* const> partials, Bytes out) const;

  /// Turns the root's `partial` into the final `values`. May overwrite `partial`. The two may be the same buffer,
  /// unless partial results are wider than values.
  void finish(std::byte* partial, Bytes values) const;

  /// Whether `finish` does more than copy.
  bool finishes() const { return widens_ || op_ == Op::avg; }

 private:
  Dtype dtype_;
  Op op_;
  double factor_;
  std::size_t leaves_;
  bool widens_;
  Reduction operation_;
};

}  // namespace colligo::kernels
