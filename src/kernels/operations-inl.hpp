// The arithmetic on accumulators. Compiled once for each target, by targets.cpp.
#if defined(COLLIGO_KERNELS_OPERATIONS) == defined(HWY_TARGET_TOGGLE)
#ifdef COLLIGO_KERNELS_OPERATIONS
#undef COLLIGO_KERNELS_OPERATIONS
#else
#define COLLIGO_KERNELS_OPERATIONS
#endif

#include <colligo/reduction.hpp>
#include <type_traits>

#include "kernels/formats-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace colligo::kernels::HWY_NAMESPACE {

/// Applies `op` to each lane.
template <Op op, class V>
HWY_INLINE V combine(V left, V right) {
  using D = hn::DFromV<V>;
  using T = hn::TFromD<D>;
  if constexpr (op == Op::sum || op == Op::avg || op == Op::premul_sum) {
    return hn::Add(left, right);
  } else if constexpr (op == Op::product && sizeof(T) == 1 && HWY_TARGET != HWY_SCALAR) {
    // x86 cannot multiply bytes, but the low byte of a wider product depends on the low bytes alone.
    const hn::Repartition<std::uint16_t, D> wide;
    const auto a = hn::BitCast(wide, left);
    const auto b = hn::BitCast(wide, right);
    const auto odd = hn::Mul(hn::ShiftRight<8>(a), hn::And(b, hn::Set(wide, 0xFF00)));
    return hn::BitCast(D(), hn::Or(odd, hn::And(hn::Mul(a, b), hn::Set(wide, 0x00FF))));
  } else if constexpr (op == Op::product) {
    return hn::Mul(left, right);
  } else if constexpr (op == Op::min && std::is_floating_point_v<T>) {
    // Avoids the min instruction, because processors differ on NaN and on signed zeros. If neither operand is less,
    // this ORs their bits, which gives NaN if either is NaN, and -0 if either is -0.
    return hn::Or(hn::IfThenZeroElse(hn::Lt(right, left), left), hn::IfThenZeroElse(hn::Lt(left, right), right));
  } else if constexpr (op == Op::max && std::is_floating_point_v<T>) {
    return hn::Neg(combine<Op::min>(hn::Neg(left), hn::Neg(right)));
  } else if constexpr (op == Op::min) {
    return hn::Min(left, right);
  } else if constexpr (op == Op::max) {
    return hn::Max(left, right);
  } else if constexpr (op == Op::bit_and) {
    return hn::And(left, right);
  } else if constexpr (op == Op::bit_or) {
    return hn::Or(left, right);
  } else {
    static_assert(op == Op::bit_xor);
    return hn::Xor(left, right);
  }
}

template <Op op, class V>
HWY_INLINE Pair<V> combine(Pair<V> left, Pair<V> right) {
  return {combine<op>(left.even, right.even), combine<op>(left.odd, right.odd)};
}

/// The textbook product, with each of its six operations rounded.
template <Op op, class V>
requires(op == Op::product) HWY_INLINE Parts<V> combine(Parts<V> left, Parts<V> right) {
  return {hn::Sub(hn::Mul(left.real, right.real), hn::Mul(left.imaginary, right.imaginary)),
          hn::Add(hn::Mul(left.real, right.imaginary), hn::Mul(left.imaginary, right.real))};
}

template <class V, class T>
HWY_INLINE V multiply(V value, T factor) {
  return hn::Mul(value, hn::Set(hn::DFromV<V>(), factor));
}

template <class V, class T>
HWY_INLINE Pair<V> multiply(Pair<V> value, T factor) {
  return {multiply(value.even, factor), multiply(value.odd, factor)};
}

template <class V, class T>
HWY_INLINE V divide(V value, T divisor) {
  return hn::Div(value, hn::Set(hn::DFromV<V>(), divisor));
}

template <class V, class T>
HWY_INLINE Pair<V> divide(Pair<V> value, T divisor) {
  return {divide(value.even, divisor), divide(value.odd, divisor)};
}

}  // namespace colligo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
