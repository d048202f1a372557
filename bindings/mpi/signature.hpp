// Type signatures: the sequences of basic types that ranks must agree on, whatever datatypes describe them.
#pragma once

#include <cstdint>

#include "abi.hpp"

namespace colligo::mpi {

/// A digest of a sequence of *symbols*. A symbol stands for the basic types that match each other, such as the integers
/// of one width, and is below `first_mixed`. Digests can be joined and repeated, so none needs its sequence spelt out.
///
/// The hash reads the sequence as a polynomial in x, modulo a prime. Repeating a sequence of length n multiplies its
/// hash h by the same factor as x^n - 1. So h / (x^n - 1) is equal for a sequence and all its repetitions, and `code`
/// does not depend on any count.
class Signature {
 public:
  /// The symbol of bytes, characters and packed data, and the code of any sequence that has one or is empty.
  static constexpr std::uint16_t wildcard = 0;
  /// The codes of sequences with several symbols begin here.
  static constexpr std::uint16_t first_mixed = 256;

  Signature() = default;
  /// One basic element of `length` symbols. A complex number has two.
  Signature(std::uint16_t symbol, int length);

  Signature& operator+=(const Signature& next);
  Signature repeated(MPI_Count times) const;

  /// The number of basic elements.
  MPI_Count elements() const { return elements_; }
  /// `wildcard`, the sequence's only symbol, or a hash from `first_mixed` on. Matching sequences have the same code.
  std::uint16_t code() const;

 private:
  std::uint64_t hash_ = 0;
  std::uint64_t power_ = 1;  // x^n.
  MPI_Count elements_ = 0;
  std::uint16_t symbol_ = wildcard;  // `first_mixed` if there are several.
};

inline bool codes_match(std::uint16_t one, std::uint16_t other) {
  return one == other || one == Signature::wildcard || other == Signature::wildcard;
}

}  // namespace colligo::mpi
