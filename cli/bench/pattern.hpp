// Values whose sums are known exactly, in any dtype.
#pragma once

#include <colligo/buffer.hpp>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace colligo::cli {

/// Eight bytes of elements that all hold `value`, which is below 65,504.
std::uint64_t repeated(Dtype dtype, unsigned value);

/// An endless vector that differs from element to element, rank to rank and seed to seed.
class Pattern {
 public:
  /// The sum of the vectors of ranks `first_rank` up to, but not including, `end_rank`.
  Pattern(Dtype dtype, unsigned seed, int first_rank, int end_rank);

  void write(Buffer buffer) const;

  /// Compares `buffer` with the pattern from element `first` on. Returns the index in `buffer` of the first difference.
  std::optional<std::size_t> find_difference(ConstBuffer buffer, std::size_t first) const;

 private:
  std::vector<std::byte> period_;
};

}  // namespace colligo::cli
