#include "kernels/accumulation.hpp"

#include "kernels/targets.hpp"

namespace colligo::kernels {

Accumulation::Accumulation(Dtype dtype, const Reduction& reduction, std::size_t leaves)
    : dtype_(dtype),
      op_(reduction.op),
      factor_(reduction.factor),
      leaves_(leaves),
      widens_((dtype == Dtype::float16 || dtype == Dtype::bfloat16) && op_ != Op::min && op_ != Op::max &&
              op_ != Op::custom),
      operation_(op_ == Op::avg || op_ == Op::premul_sum ? Op::sum : reduction) {}

void Accumulation::lift(ConstBytes values, std::byte* partial) const {
  const std::byte* source = values.data();
  if (widens_) {
    convert(dtype_, &Conversions::widen, {.sources = {&source, 1}, .out = partial, .bytes = values.size()});
    source = partial;
  }
  if (op_ != Op::premul_sum) return put(partial, {source, wide(values.size())});
  reduce(dtype(), Op::premul_sum, {{&source, 1}, &factor_, partial, nullptr, wide(values.size())});
}

void Accumulation::fold(std::span<const std::byte* const> partials, Bytes out) const {
  reduce(dtype(), operation_, {.sources = partials, .out = out.data(), .bytes = out.size()});
}

void Accumulation::finish(std::byte* partial, Bytes values) const {
  const std::byte* const source = partial;
  if (op_ == Op::avg) {
    reduce(dtype(), Op::avg,
           {.sources = {&source, 1},
            .out = widens_ ? partial : values.data(),
            .bytes = wide(values.size()),
            .divisor = leaves_});
  } else if (!widens_) {
    get(values, partial);
  }
  if (widens_)
    convert(dtype_, &Conversions::narrow, {.sources = {&source, 1}, .out = values.data(), .bytes = values.size()});
}

}  // namespace colligo::kernels
