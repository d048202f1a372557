// How stored elements become accumulators and back. Compiled once for each target, by targets.cpp.
//
// A format has `D`, the tag of its accumulators' lanes; `step`, the bytes that one load takes; `load` and `store`.
#if defined(COLLIGO_KERNELS_FORMATS) == defined(HWY_TARGET_TOGGLE)
#ifdef COLLIGO_KERNELS_FORMATS
#undef COLLIGO_KERNELS_FORMATS
#else
#define COLLIGO_KERNELS_FORMATS
#endif

#include <hwy/highway.h>

#include <bit>
#include <cstddef>
#include <cstdint>

HWY_BEFORE_NAMESPACE();
namespace colligo::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// The constructors below are spelled out because GCC compiles implicit ones for the default target, and on Arm then
// cannot inline the vector's own.

/// The accumulators of a format that splits each load in two.
template <class V>
struct Pair {
  HWY_INLINE Pair() {}
  HWY_INLINE Pair(V evens, V odds) : even(evens), odd(odds) {}

  V even;
  V odd;
};

template <class V>
struct Parts {
  HWY_INLINE Parts() {}
  HWY_INLINE Parts(V reals, V imaginaries) : real(reals), imaginary(imaginaries) {}

  V real;
  V imaginary;
};

template <class T>
struct Plain {
  using D = hn::ScalableTag<T>;
  static constexpr std::size_t step = hn::MaxLanes(D()) * sizeof(T);

  static HWY_INLINE hn::Vec<D> load(const std::byte* from) { return hn::LoadU(D(), reinterpret_cast<const T*>(from)); }
  static HWY_INLINE void store(hn::Vec<D> value, std::byte* to) { hn::StoreU(value, D(), reinterpret_cast<T*>(to)); }
};

/// Any byte but zero is true, and becomes 1.
struct Boolean : Plain<std::uint8_t> {
  static HWY_INLINE hn::Vec<D> load(const std::byte* from) { return hn::Min(Plain::load(from), hn::Set(D(), 1)); }
};

/// Splits complex numbers into real and imaginary parts. Only the product needs that: the other ops treat a complex
/// number as two reals.
template <class T>
struct Complex {
  using D = hn::ScalableTag<T>;
  static constexpr std::size_t step = 2 * Plain<T>::step;

  static HWY_INLINE Parts<hn::Vec<D>> load(const std::byte* from) {
    Parts<hn::Vec<D>> value;
    hn::LoadInterleaved2(D(), reinterpret_cast<const T*>(from), value.real, value.imaginary);
    return value;
  }
  static HWY_INLINE void store(const Parts<hn::Vec<D>>& value, std::byte* to) {
    hn::StoreInterleaved2(value.real, value.imaginary, D(), reinterpret_cast<T*>(to));
  }
};

using Floats = hn::ScalableTag<float>;
using Words = hn::ScalableTag<std::uint32_t>;

/// Leaves the nearest bfloat16, ties to even, in the upper half of each word; Highway's own demotion truncates.
/// A NaN survives because its lower half is zero: arithmetic only makes the default NaN or passes on an operand's.
HWY_INLINE hn::Vec<Words> round_to_upper_half(hn::Vec<Floats> value) {
  const auto bits = hn::BitCast(Words(), value);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1));
  return hn::Add(hn::Add(bits, hn::Set(Words(), 0x7FFF)), odd);
}

#if HWY_TARGET == HWY_SCALAR

struct Brain16 {
  using D = Floats;
  static constexpr std::size_t step = 2;

  static HWY_INLINE hn::Vec<D> load(const std::byte* from) {
    return hn::BitCast(D(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), Plain<std::uint16_t>::load(from))));
  }
  static HWY_INLINE void store(hn::Vec<D> value, std::byte* to) {
    using Half = Plain<std::uint16_t>;
    Half::store(hn::TruncateTo(Half::D(), hn::ShiftRight<16>(round_to_upper_half(value))), to);
  }
};

/// Converts float16 in software. Highway's own scalar conversion truncates, and handles neither infinity nor NaN.
struct Ieee16 {
  using D = Floats;
  using Half = Plain<std::uint16_t>;
  static constexpr std::size_t step = 2;
  static constexpr std::uint32_t infinity16 = 0x7C00;
  static constexpr std::uint32_t infinity32 = 0x7F800000;
  static constexpr std::uint32_t rebias = (127 - 15) << 23;

  static hn::Vec<D> load(const std::byte* from) {
    const std::uint32_t bits = hn::GetLane(Half::load(from));
    const std::uint32_t magnitude = bits & 0x7FFF;
    std::uint32_t wide = (magnitude << 13) + rebias;
    if (magnitude >= infinity16) wide |= infinity32;
    if (magnitude < 0x400) wide = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    return hn::Set(D(), std::bit_cast<float>(wide | (bits & 0x8000) << 16));
  }

  static void store(hn::Vec<D> value, std::byte* to) {
    const auto bits = std::bit_cast<std::uint32_t>(hn::GetLane(value));
    const std::uint32_t magnitude = bits & 0x7FFFFFFF;
    const auto size = std::bit_cast<float>(magnitude);
    std::uint32_t narrow = magnitude > infinity32 ? infinity16 | 0x200 : infinity16;
    if (size < 0x1p-14F) {
      // Adding 0.5 rounds to a subnormal float16: floats just above 0.5 are 2^-24 apart, as those subnormals are.
      narrow = std::bit_cast<std::uint32_t>(size + 0.5F) - std::bit_cast<std::uint32_t>(0.5F);
    } else if (size < 0x1p16F) {
      narrow = (magnitude - rebias + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    }
    Half::store(hn::Set(Half::D(), static_cast<std::uint16_t>(narrow | (bits >> 16 & 0x8000))), to);
  }
};

#else

/// bfloat16, two elements to a 32-bit word. A shift and a mask widen them in place, which costs less than moving lanes.
struct Brain16 {
  using D = Floats;
  static constexpr std::size_t step = Plain<std::uint32_t>::step;

  static HWY_INLINE Pair<hn::Vec<D>> load(const std::byte* from) {
    const auto words = Plain<std::uint32_t>::load(from);
    return {hn::BitCast(D(), hn::ShiftLeft<16>(words)), hn::BitCast(D(), hn::And(words, hn::Set(Words(), 0xFFFF0000)))};
  }
  static HWY_INLINE void store(const Pair<hn::Vec<D>>& value, std::byte* to) {
    using Halves = Plain<std::uint16_t>;
    const auto even = hn::BitCast(Halves::D(), hn::ShiftRight<16>(round_to_upper_half(value.even)));
    const auto odd = hn::BitCast(Halves::D(), round_to_upper_half(value.odd));
    Halves::store(hn::OddEven(odd, even), to);
  }
};

/// Every vector target that is built converts in hardware, to nearest even.
struct Ieee16 {
  using D = Floats;
  using Stored = hn::Rebind<hwy::float16_t, D>;
  static constexpr std::size_t step = Plain<float>::step / 2;

  static HWY_INLINE hn::Vec<D> load(const std::byte* from) {
    return hn::PromoteTo(D(), hn::LoadU(Stored(), reinterpret_cast<const hwy::float16_t*>(from)));
  }
  static HWY_INLINE void store(hn::Vec<D> value, std::byte* to) {
    hn::StoreU(hn::DemoteTo(Stored(), value), Stored(), reinterpret_cast<hwy::float16_t*>(to));
  }
};

#endif

}  // namespace colligo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
