#pragma once

#include "kernels/reduce.hpp"
#include "util/bytes.hpp"

namespace colligo::kernels {

/// A reduction in stages, for partial results that travel. Lifting each leaf, folding subtrees, and finishing the
/// root gives the bits of one `reduce` over the same tree.
class Accumulation {
 public:
  /// `leaves` is the number of values in the whole tree.
  Accumulation(Dtype dtype, const Reduction& reduction, std::size_t leaves);

  /// What partial results are, and how they combine.
  Dtype dtype() const { return widens_ ? Dtype::float32 : dtype_; }
  const Reduction& operation() const { return operation_; }

  /// The bytes that partial results take for this many bytes of values.
  std::size_t wide(std::size_t bytes) const { return widens_ ? 2 * bytes : bytes; }

  /// Whether `lift` does more than copy.
  bool lifts() const { return widens_ || op_ == Op::premul_sum; }

  void lift(ConstBytes values, std::byte* partial) const;

  /// Combines neighbouring subtrees, at most `max_sources` of them. `out` may be one of them.
  void fold(std::span<const std::byte* const> partials, Bytes out) const;

  /// May overwrite `partial`, and may be in place unless that is wider.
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
