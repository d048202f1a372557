#include "bench/pattern.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>

namespace colligo::cli {
namespace {

// The pattern's period is a prime, so that data displaced by whole chunks or cache lines fails the check.
constexpr std::size_t period_elements = 4099;

std::uint64_t half_float(unsigned value, int fraction_bits) {
  if (value == 0) return 0;
  const int exponent = std::ilogb(value);
  const int bias = (1 << (14 - fraction_bits)) - 1;
  // Adds the significand with its leading one, which raises the exponent field by one; hence the -1. A carry from
  // rounding raises it in the same way.
  return ((exponent + bias - 1) << fraction_bits) + std::lrint(std::ldexp(value, fraction_bits - exponent));
}

/// The bytes of an element, or of either part of a complex one.
std::size_t part_size(Dtype dtype) {
  return dtype == Dtype::complex64 || dtype == Dtype::complex128 ? size_of(dtype) / 2 : size_of(dtype);
}

/// Encodes `value` as `dtype`, in the low `part_size` bytes of the result.
std::uint64_t encode(Dtype dtype, unsigned value) {
  switch (dtype) {
    case Dtype::boolean: return value != 0 ? 1 : 0;
    case Dtype::float16: return half_float(value, 10);
    case Dtype::bfloat16: return half_float(value, 7);
    case Dtype::float32:
    case Dtype::complex64: return std::bit_cast<std::uint32_t>(static_cast<float>(value));
    case Dtype::float64:
    case Dtype::complex128: return std::bit_cast<std::uint64_t>(static_cast<double>(value));
    default: return size_of(dtype) == 1 ? value & 0xFF : value;
  }
}

}  // namespace

std::uint64_t repeated(Dtype dtype, unsigned value) {
  std::uint64_t word = encode(dtype, value);
  for (std::size_t bits = 8 * part_size(dtype); bits < 64; bits *= 2) word |= word << bits;
  return word;
}

Pattern::Pattern(Dtype dtype, unsigned seed, int first_rank, int end_rank) : period_(period_elements * size_of(dtype)) {
  const std::size_t part = part_size(dtype);
  std::vector<unsigned> sums(period_.size() / part);
  for (int rank = first_rank; rank < end_rank; ++rank) {
    std::mt19937 random((seed << 16) + static_cast<unsigned>(rank));
    // Values are small enough that a sum over 1,024 ranks fits in float16. Bools are mostly false, or every sum would
    // be true.
    for (unsigned& sum : sums) sum += dtype == Dtype::boolean ? (random() % 8 == 0 ? 1 : 0) : random() % 64;
  }
  for (std::size_t i = 0; i < sums.size(); ++i) {
    const std::uint64_t bits = encode(dtype, sums[i]);
    std::memcpy(&period_[i * part], &bits, part);
  }
}

void Pattern::write(Buffer buffer) const {
  for (std::size_t at = 0; at < buffer.size_bytes(); at += period_.size()) {
    std::memcpy(static_cast<std::byte*>(buffer.data) + at, period_.data(),
                std::min(period_.size(), buffer.size_bytes() - at));
  }
}

std::optional<std::size_t> Pattern::find_difference(ConstBuffer buffer, std::size_t first) const {
  const auto* const data = static_cast<const std::byte*>(buffer.data);
  std::size_t phase = first % period_elements * size_of(buffer.dtype);
  for (std::size_t at = 0; at < buffer.size_bytes(); phase = 0) {
    const std::size_t bytes = std::min(period_.size() - phase, buffer.size_bytes() - at);
    if (std::memcmp(data + at, &period_[phase], bytes) != 0) {
      const std::byte* const wrong = std::mismatch(data + at, data + at + bytes, &period_[phase]).first;
      return static_cast<std::size_t>(wrong - data) / size_of(buffer.dtype);
    }
    at += bytes;
  }
  return std::nullopt;
}

}  // namespace colligo::cli
