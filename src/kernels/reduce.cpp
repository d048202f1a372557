#include "kernels/reduce.hpp"

#include <cstring>
#include <type_traits>

#include "kernels/custom.hpp"
#include "kernels/float_mode.hpp"
#include "kernels/targets.hpp"
#include "util/bytes.hpp"

namespace colligo::kernels {
namespace {

std::span<const Target> usable_targets() {
  static const std::span<const Target> targets = find_targets();
  return targets;
}

bool is_integer_average(Dtype dtype, Op op) { return op == Op::avg && dtype >= Dtype::int8 && dtype <= Dtype::uint64; }

/// Divides the sums in `operands.out` toward zero. No instruction set that is built divides integers in vectors.
template <class T>
void divide_sums(const Operands& operands) {
  using Wide = std::common_type_t<T, int>;  // The divisor may not fit a narrow T.
  const auto divisor = static_cast<Wide>(operands.divisor != 0 ? operands.divisor : operands.sources.size());
  for (std::size_t at = 0; at < operands.bytes; at += sizeof(T)) {
    T value = 0;
    std::memcpy(&value, operands.out + at, sizeof value);
    value = static_cast<T>(value / divisor);
    std::memcpy(operands.out + at, &value, sizeof value);
  }
}

/// As in NCCL, the sum wraps in the dtype before it is divided.
[[gnu::noinline]] void average_integers(std::span<const Target> targets, Dtype dtype, const Operands& operands) {
  // In the order of `Dtype`.
  static constexpr std::array divide{divide_sums<std::int8_t>,   divide_sums<std::int16_t>, divide_sums<std::int32_t>,
                                     divide_sums<std::int64_t>,  divide_sums<std::uint8_t>, divide_sums<std::uint16_t>,
                                     divide_sums<std::uint32_t>, divide_sums<std::uint64_t>};
  reduce_on(targets, dtype, Op::sum, {.sources = operands.sources, .out = operands.out, .bytes = operands.bytes});
  divide.at(static_cast<std::size_t>(dtype) - static_cast<std::size_t>(Dtype::int8))(operands);
  if (operands.copy != nullptr) put(operands.copy, {operands.out, operands.bytes});
}

}  // namespace

bool supports(Dtype dtype, Op op) {
  if (dtype > Dtype::complex128 || op > Op::custom) return false;
  return op == Op::custom || is_integer_average(dtype, op) || usable_targets().back().kernel(dtype, op) != nullptr;
}

void reduce_on(std::span<const Target> targets, Dtype dtype, Op op, const Operands& operands) {
  if (is_integer_average(dtype, op)) return average_integers(targets, dtype, operands);
  const StandardFloatMode mode;
  std::size_t done = 0;
  for (const Target& target : targets) {
    if (operands.bytes - done >= target.vector_bytes) done = target.kernel(dtype, op)(operands, done);
    if (done == operands.bytes) return;
  }
}

void convert(Dtype dtype, Kernel Conversions::*direction, const Operands& operands) {
  const StandardFloatMode mode;
  std::size_t done = 0;
  for (const Target& target : usable_targets()) {
    done = ((dtype == Dtype::float16 ? target.float16 : target.bfloat16).*direction)(operands, done);
  }
}

void reduce(Dtype dtype, const Reduction& reduction, const Operands& operands) {
  if (reduction.op == Op::custom) {
    reduce_custom(*reduction.function, operands);
  } else {
    reduce_on(usable_targets(), dtype, reduction.op, operands);
  }
}

void stream(std::byte* to, ConstBytes from) {
  constexpr std::size_t line = 64;
  const std::size_t head = std::min(from.size(), -reinterpret_cast<std::uintptr_t>(to) % line);
  const std::byte* const source = from.data() + head;
  const Operands body{.sources = {&source, 1}, .out = to + head, .bytes = from.size() - head};
  put(to, from.first(head));
  const std::size_t done = head + usable_targets().front().stream(body, 0);
  put(to + done, from.subspan(done));
}

}  // namespace colligo::kernels
