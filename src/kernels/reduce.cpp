#include "kernels/reduce.hpp"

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

}  // namespace

bool supports(Dtype dtype, Op op) {
  if (dtype > Dtype::complex128 || op > Op::custom) return false;
  return op == Op::custom || usable_targets().back().kernel(dtype, op) != nullptr;
}

void reduce_on(std::span<const Target> targets, Dtype dtype, Op op, const Operands& operands) {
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
