#include "kernels/targets.hpp"

#include <type_traits>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

// Builds only these targets. Reductions are memory-bound, so SSE and SVE would add little but compile time. The
// fallback must be truly scalar, not emulated vectors, because it also handles the tail that the vector targets leave.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_SCALAR))
#define HWY_COMPILE_ALL_ATTAINABLE
#define HWY_BROKEN_EMU128 1
#define HWY_DISABLE_PCLMUL_AES

// Highway includes this file again for each target.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/targets.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>

#include "kernels/tree-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace colligo::kernels::HWY_NAMESPACE {
namespace {

using Row = KernelTable::value_type;

template <class Format, Op... ops>
constexpr Row with(Row row = {}) {
  ((row[static_cast<std::size_t>(ops)] = &Tree<Format, ops>::reduce), ...);
  return row;
}

template <class Format>
constexpr Row sums = with<Format, Op::sum, Op::avg, Op::premul_sum>();

template <class Format>
constexpr Row real_row = with<Format, Op::product, Op::min, Op::max>(sums<Format>);

template <class T>
constexpr Row complex_row = with<Complex<T>, Op::product>(sums<Plain<T>>);

// Integer types share kernels: only min and max depend on the sign, and the bitwise ops do not depend on the width.
template <class T>
constexpr Row integer_row = with<Plain<T>, Op::min, Op::max>(with<Plain<std::make_unsigned_t<T>>, Op::sum, Op::product>(
    with<Plain<std::uint8_t>, Op::bit_and, Op::bit_or, Op::bit_xor>()));

constexpr Row boolean_row() {
  Row row = with<Boolean, Op::bit_and, Op::bit_or, Op::bit_xor>();
  for (const Op op : {Op::sum, Op::max}) row[static_cast<std::size_t>(op)] = &Tree<Boolean, Op::bit_or>::reduce;
  for (const Op op : {Op::product, Op::min}) row[static_cast<std::size_t>(op)] = &Tree<Boolean, Op::bit_and>::reduce;
  return row;
}

// In the order of `Dtype`.
constexpr KernelTable table{
    Row{},
    boolean_row(),
    integer_row<std::int8_t>,
    integer_row<std::int16_t>,
    integer_row<std::int32_t>,
    integer_row<std::int64_t>,
    integer_row<std::uint8_t>,
    integer_row<std::uint16_t>,
    integer_row<std::uint32_t>,
    integer_row<std::uint64_t>,
    real_row<Ieee16>,
    real_row<Brain16>,
    real_row<Plain<float>>,
    real_row<Plain<double>>,
    complex_row<float>,
    complex_row<double>,
};

HWY_INLINE void store_floats(hn::Vec<Floats> value, float* to) { hn::StoreU(value, Floats(), to); }
HWY_INLINE void load_floats(const float* from, hn::Vec<Floats>& value) { value = hn::LoadU(Floats(), from); }

template <class V>
HWY_INLINE void store_floats(const Pair<V>& value, float* to) {
  hn::StoreInterleaved2(value.even, value.odd, Floats(), to);
}

template <class V>
HWY_INLINE void load_floats(const float* from, Pair<V>& value) {
  hn::LoadInterleaved2(Floats(), from, value.even, value.odd);
}

template <class Format>
std::size_t widen(const Operands& operands, std::size_t at) {
  const std::byte* const from = operands.sources[0];
  auto* const to = reinterpret_cast<float*>(operands.out);
  for (const std::size_t end = operands.bytes; at + Format::step <= end; at += Format::step) {
    store_floats(Format::load(from + at), to + at / 2);
  }
  return at;
}

template <class Format>
std::size_t narrow(const Operands& operands, std::size_t at) {
  const auto* const from = reinterpret_cast<const float*>(operands.sources[0]);
  std::byte* const to = operands.out;
  for (const std::size_t end = operands.bytes; at + Format::step <= end; at += Format::step) {
    decltype(Format::load(nullptr)) value;
    load_floats(from + at / 2, value);
    Format::store(value, to + at);
  }
  return at;
}

std::size_t stream(const Operands& operands, std::size_t at) {
  using Format = Plain<std::uint32_t>;
  const std::byte* const from = operands.sources[0];
  std::byte* const to = operands.out;
  for (const std::size_t end = operands.bytes; at + Format::step <= end; at += Format::step) {
    hn::Stream(Format::load(from + at), Format::D(), reinterpret_cast<std::uint32_t*>(to + at));
  }
  hwy::FlushStream();
  return at;
}

constexpr Target target(std::string_view name) {
  return {name,  Plain<std::uint8_t>::step, &table, {widen<Ieee16>, narrow<Ieee16>}, {widen<Brain16>, narrow<Brain16>},
          stream};
}

}  // namespace
}  // namespace colligo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace colligo::kernels {

std::span<const Target> find_targets() {
#if defined(__x86_64__)
  static constexpr std::array all{N_AVX3::target("AVX512"), N_AVX2::target("AVX2"), N_SCALAR::target("scalar")};
  __builtin_cpu_init();
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid(1, &unused, &unused, &features, &unused);  // Older Clangs have no name for F16C.
  const bool avx2 = (features & bit_F16C) != 0 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
                    __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  return std::span(all).subspan(avx512 ? 0 : avx2 ? 1 : 2);
#else
  static constexpr std::array all{N_NEON::target("NEON"), N_SCALAR::target("scalar")};
  return all;
#endif
}

}  // namespace colligo::kernels
#endif
