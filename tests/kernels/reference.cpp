#include "kernels/reference.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace colligo::kernels::reference {
namespace {

struct Layout {
  int fraction_bits;
  int bias;

  explicit Layout(Dtype dtype)
      : fraction_bits(dtype == Dtype::float16 ? 10 : 7), bias((1 << (14 - fraction_bits)) - 1) {}
  int infinity() const { return (2 * bias + 1) << fraction_bits; }

  /// Infinity's bits count as the next power of two, which is how rounding sees them.
  double value(int magnitude) const {
    const int exponent = magnitude >> fraction_bits;
    const int significand = magnitude % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
    return std::ldexp(significand, std::max(exponent, 1) - bias - fraction_bits);
  }
};

template <class T>
T get(const Bytes& data, std::size_t index) {
  T value;
  std::memcpy(&value, &data[index * sizeof(T)], sizeof(T));
  return value;
}

template <class T>
void put(Bytes& data, std::size_t index, T value) {
  std::memcpy(&data[index * sizeof(T)], &value, sizeof(T));
}

bool apply(Op op, bool a, bool b) {
  if (op == Op::bit_xor) return a != b;
  return op == Op::sum || op == Op::max || op == Op::bit_or ? a || b : a && b;
}

template <std::integral T>
T apply(Op op, T a, T b) {
  switch (op) {
    case Op::avg:
    case Op::sum: return static_cast<T>(static_cast<std::uint64_t>(a) + static_cast<std::uint64_t>(b));
    case Op::product: return static_cast<T>(static_cast<std::uint64_t>(a) * static_cast<std::uint64_t>(b));
    case Op::min: return std::min(a, b);
    case Op::max: return std::max(a, b);
    case Op::bit_and: return a & b;
    case Op::bit_or: return a | b;
    default: return a ^ b;
  }
}

template <std::floating_point T>
T apply(Op op, T a, T b) {
  if (op == Op::product) return a * b;
  if (op != Op::min && op != Op::max) return a + b;
  if (std::isnan(a) || std::isnan(b)) return NAN;
  const bool a_is_less = a == b ? std::signbit(a) : a < b;
  return a_is_less == (op == Op::min) ? a : b;
}

template <class T>
std::complex<T> apply(Op op, std::complex<T> a, std::complex<T> b) {
  if (op != Op::product) return a + b;
  return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
}

template <class T, class Leaf>
T tree(Op op, const Leaf& leaf, std::size_t first, std::size_t count) {
  if (count == 1) return leaf(first);
  std::size_t left = 1;
  while (2 * left < count) left *= 2;
  return apply(op, tree<T>(op, leaf, first, left), tree<T>(op, leaf, first + left, count - left));
}

/// Elements are kept as `Stored` and combined as `T`. `Real` is the type of a factor, or void if there is none.
template <class Stored, class T = Stored, class Real = void>
Bytes reduce_as(Dtype dtype, Op op, const std::vector<Bytes>& sources, const std::vector<double>& factors) {
  constexpr bool half = std::same_as<Stored, std::uint16_t> && std::same_as<T, float>;
  Bytes out(sources[0].size());
  for (std::size_t i = 0; i < out.size() / sizeof(Stored); ++i) {
    const auto leaf = [&](std::size_t source) {
      T value = get<Stored>(sources[source], i);
      if constexpr (half) value = widen(dtype, get<Stored>(sources[source], i));
      if constexpr (!std::is_void_v<Real>) {
        if (op == Op::premul_sum) value *= static_cast<Real>(factors[source]);
      }
      return value;
    };
    T result = tree<T>(op, leaf, 0, sources.size());
    if constexpr (!std::is_void_v<Real>) {
      if (op == Op::avg) result /= static_cast<Real>(sources.size());
    } else if constexpr (std::is_signed_v<T>) {
      if (op == Op::avg) result = static_cast<T>(std::int64_t{result} / std::ssize(sources));
    } else {
      if (op == Op::avg) result = static_cast<T>(std::uint64_t{result} / sources.size());
    }
    if constexpr (half) {
      put(out, i, narrow(dtype, result));
    } else {
      put<Stored>(out, i, result);
    }
  }
  return out;
}

template <class T, class IsNan>
void replace(Bytes& data, IsNan is_nan, T nan) {
  for (std::size_t i = 0; i < data.size() / sizeof(T); ++i) {
    if (is_nan(get<T>(data, i))) put(data, i, nan);
  }
}

}  // namespace

float widen(Dtype dtype, std::uint16_t bits) {
  const Layout layout(dtype);
  const int magnitude = bits & 0x7FFF;
  if (magnitude > layout.infinity()) return NAN;
  const float size = magnitude == layout.infinity() ? INFINITY : static_cast<float>(layout.value(magnitude));
  return bits == magnitude ? size : -size;
}

std::uint16_t narrow(Dtype dtype, float value) {
  if (std::isnan(value)) return 0x7FFF;
  const Layout layout(dtype);
  const double size = std::fabs(value);
  int below = 0;
  int above = layout.infinity();
  while (above - below > 1) {
    const int middle = (below + above) / 2;
    (layout.value(middle) <= size ? below : above) = middle;
  }
  const double halfway = (layout.value(below) + layout.value(above)) / 2;
  const bool down = size < halfway || (size == halfway && below % 2 == 0);
  return static_cast<std::uint16_t>((down ? below : above) | (std::signbit(value) ? 0x8000 : 0));
}

Bytes reduce(Dtype dtype, Op op, const std::vector<Bytes>& sources, const std::vector<double>& factors) {
  switch (dtype) {
    case Dtype::boolean: return reduce_as<std::uint8_t, bool>(dtype, op, sources, factors);
    case Dtype::int8: return reduce_as<std::int8_t>(dtype, op, sources, factors);
    case Dtype::int16: return reduce_as<std::int16_t>(dtype, op, sources, factors);
    case Dtype::int32: return reduce_as<std::int32_t>(dtype, op, sources, factors);
    case Dtype::int64: return reduce_as<std::int64_t>(dtype, op, sources, factors);
    case Dtype::uint8: return reduce_as<std::uint8_t>(dtype, op, sources, factors);
    case Dtype::uint16: return reduce_as<std::uint16_t>(dtype, op, sources, factors);
    case Dtype::uint32: return reduce_as<std::uint32_t>(dtype, op, sources, factors);
    case Dtype::uint64: return reduce_as<std::uint64_t>(dtype, op, sources, factors);
    case Dtype::float16:
    case Dtype::bfloat16: return reduce_as<std::uint16_t, float, float>(dtype, op, sources, factors);
    case Dtype::float32: return reduce_as<float, float, float>(dtype, op, sources, factors);
    case Dtype::float64: return reduce_as<double, double, double>(dtype, op, sources, factors);
    case Dtype::complex64:
      return reduce_as<std::complex<float>, std::complex<float>, float>(dtype, op, sources, factors);
    case Dtype::complex128:
      return reduce_as<std::complex<double>, std::complex<double>, double>(dtype, op, sources, factors);
    default: throw std::logic_error("this dtype has no arithmetic");
  }
}

Bytes without_payloads(Dtype dtype, Bytes data) {
  const auto is_nan = [](auto value) { return std::isnan(value); };
  const auto is_half_nan = [&](std::uint16_t bits) { return (bits & 0x7FFF) > Layout(dtype).infinity(); };
  if (dtype == Dtype::float16 || dtype == Dtype::bfloat16) replace<std::uint16_t>(data, is_half_nan, 0x7FFF);
  if (dtype == Dtype::float32 || dtype == Dtype::complex64) replace<float>(data, is_nan, NAN);
  if (dtype == Dtype::float64 || dtype == Dtype::complex128) replace<double>(data, is_nan, NAN);
  return data;
}

}  // namespace colligo::kernels::reference
