#include "support/scenario.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/reference.hpp"

namespace colligo::test {
namespace {

namespace reference = kernels::reference;
using reference::Bytes;

class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t operator()() {
    state_ += 0x9e3779b97f4a7c15;
    const std::uint64_t mixed = (state_ ^ (state_ >> 31)) * 0xbf58476d1ce4e5b9;
    return mixed ^ (mixed >> 29);
  }
  int below(std::size_t limit) { return static_cast<int>((*this)() % limit); }

 private:
  std::uint64_t state_;
};

std::vector<Op> ops_of(Dtype dtype) {
  using enum Op;
  if (dtype >= Dtype::complex64) return {sum, product, avg, premul_sum};
  if (dtype >= Dtype::float16) return {sum, sum, product, min, max, avg, premul_sum};
  if (dtype != Dtype::boolean) return {sum, product, min, max, avg, bit_and, bit_or, bit_xor};
  return {sum, product, min, max, bit_and, bit_or, bit_xor};
}

/// Floats spread over a few binades, so that the order of a sum shows in its bits.
Bytes random_values(Dtype dtype, std::size_t count, Values values, Random random) {
  const bool is_complex = dtype >= Dtype::complex64;
  const std::size_t width = size_of(dtype) / (is_complex ? 2 : 1);
  Bytes data(count * size_of(dtype));
  for (std::size_t at = 0; at < data.size(); at += width) {
    std::uint64_t bits = random();
    double real = static_cast<double>(static_cast<std::int64_t>(bits)) * 0x1p-63 * (1 << (bits % 4));
    if (values == Values::in_any_order) real = std::copysign(static_cast<double>(1 + (bits >> 8) % 4), real);
    if (dtype == Dtype::boolean) bits = bits % 4 == 0 ? 0 : 1;
    if (dtype >= Dtype::float16) {
      bits = width == 8   ? std::bit_cast<std::uint64_t>(real)
             : width == 4 ? std::bit_cast<std::uint32_t>(static_cast<float>(real))
                          : reference::narrow(dtype, static_cast<float>(real));
    }
    std::memcpy(&data[at], &bits, width);
  }
  return data;
}

template <class Real>
void divide(Bytes& data, int divisor) {
  for (Real& value : std::span(reinterpret_cast<Real*>(data.data()), data.size() / sizeof(Real))) {
    value /= static_cast<Real>(divisor);
  }
}

/// The contract across hosts: each host's tree, then the tree of hosts by their lowest ranks, and one rounding.
Bytes reduce_by_host(Dtype dtype, Op op, std::vector<Bytes> blocks, const std::vector<double>& factors,
                     const std::vector<int>& hosts) {
  if (dtype < Dtype::float16) return reference::reduce(dtype, op, blocks, factors);  // Integers ignore the order.
  const bool half = dtype == Dtype::float16 || dtype == Dtype::bfloat16;
  const std::size_t count = blocks[0].size() / size_of(dtype);
  for (Bytes& block : blocks) {
    if (!half) break;
    Bytes wide(4 * count);
    for (std::size_t i = 0; i < count; ++i) {
      reinterpret_cast<float*>(wide.data())[i] =
          reference::widen(dtype, reinterpret_cast<std::uint16_t*>(block.data())[i]);
    }
    block = wide;
  }

  const Dtype wide = half ? Dtype::float32 : dtype;
  std::vector<Bytes> partials;
  for (std::size_t first = 0; first < hosts.size(); ++first) {
    if (std::ranges::find(hosts, hosts[first]) - hosts.begin() != static_cast<std::ptrdiff_t>(first)) continue;
    std::vector<Bytes> own;
    std::vector<double> weights;
    for (std::size_t rank = first; rank < hosts.size(); ++rank) {
      if (hosts[rank] != hosts[first]) continue;
      own.push_back(blocks[rank]);
      weights.push_back(factors[rank]);
    }
    partials.push_back(reference::reduce(wide, op == Op::avg ? Op::sum : op, own, weights));
  }
  Bytes total = reference::reduce(wide, op == Op::avg || op == Op::premul_sum ? Op::sum : op, partials, factors);
  if (op == Op::avg) {
    const bool doubles = wide == Dtype::float64 || wide == Dtype::complex128;
    (doubles ? divide<double> : divide<float>)(total, static_cast<int>(hosts.size()));
  }
  if (!half) return total;

  Bytes result(2 * count);
  for (std::size_t i = 0; i < count; ++i) {
    reinterpret_cast<std::uint16_t*>(result.data())[i] =
        reference::narrow(dtype, reinterpret_cast<float*>(total.data())[i]);
  }
  return result;
}

/// The call as a whole, from which any rank's inputs and outputs follow.
struct Plan {
  Plan(std::uint64_t number, int size, const std::vector<std::size_t>& sizes, Values sort)
      : seed(number), ranks(size), values(sort) {
    Random random(seed);
    kind = static_cast<Kind>(1 + random.below(8));
    reduces = kind == Kind::reduce || kind == Kind::all_reduce || kind == Kind::reduce_scatter;
    dtype = static_cast<Dtype>(reduces ? 1 + random.below(15) : random.below(16));
    op = ops_of(dtype)[random.below(ops_of(dtype).size())];
    root = random.below(ranks);
    uneven = kind >= Kind::gather && random.below(2) == 0;
    const auto draw = [&] {
      const std::size_t count = sizes[random.below(sizes.size())] / size_of(dtype) + random.below(3);
      return count == 0 ? 0 : count - 1;
    };
    counts.assign(static_cast<std::size_t>(ranks) * ranks, draw());
    if (uneven) std::ranges::generate(counts, draw);
  }

  /// What rank `from` contributes for rank `to`.
  Bytes sent(int from, int to) const {
    const bool per_peer = kind >= Kind::scatter;
    const int cell = (kind == Kind::reduce_scatter ? 0 : from) * ranks + (per_peer ? to : 0);
    return random_values(dtype, counts[cell], values,
                         Random(Random(seed + 1)() + 4096ULL * from + (per_peer ? to : 0)));
  }

  double factor(int rank) const { return rank + (values == Values::any ? 0.3 : 0.5); }

  std::vector<Bytes> inputs(int rank) const {
    if (kind == Kind::broadcast || (kind == Kind::scatter && rank != root)) return {};
    std::vector<Bytes> blocks(kind >= Kind::scatter ? ranks : 1);
    for (int to = 0; to < std::ssize(blocks); ++to) blocks[to] = sent(rank, to);
    return blocks;
  }

  std::vector<Bytes> outputs(int rank, const std::vector<int>& hosts) const {
    if (kind == Kind::broadcast || kind == Kind::scatter) return {sent(root, rank)};
    if ((kind == Kind::reduce || kind == Kind::gather) && rank != root) return {};
    std::vector<Bytes> blocks(ranks);
    std::vector<double> factors(ranks);
    for (int from = 0; from < ranks; ++from) {
      blocks[from] = sent(from, rank);
      factors[from] = factor(from);
    }
    if (reduces && !hosts.empty()) return {reduce_by_host(dtype, op, blocks, factors, hosts)};
    if (reduces) return {reference::reduce(dtype, op, blocks, factors)};
    return blocks;
  }

  std::uint64_t seed;
  int ranks;
  Values values;
  Kind kind;
  bool reduces;
  Dtype dtype;
  Op op;
  int root;
  bool uneven;
  std::vector<std::size_t> counts;
};

/// Where the blocks of one side lie in the scenario's memory.
struct Placement {
  std::vector<std::size_t> offsets;
  bool flat = true;
};

template <class Void>
BasicBlocks<Void> view(Bytes& memory, const Placement& place, const std::vector<Bytes>& blocks, Dtype dtype) {
  std::vector<BasicBuffer<Void>> list;
  std::vector<std::size_t> counts;
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    counts.push_back(blocks[i].size() / size_of(dtype));
    list.emplace_back(&memory[place.offsets[i]], counts.back(), dtype);
  }
  if (list.empty()) return {};
  if (!place.flat) return list;
  const BasicBuffer<Void> whole(list[0].data, std::accumulate(counts.begin(), counts.end(), std::size_t{0}), dtype);
  if (std::ranges::count(counts, counts[0]) == std::ssize(counts)) return whole;
  return {whole, counts};
}

}  // namespace

Scenario::Scenario(std::uint64_t seed, int rank, int ranks, const std::vector<std::size_t>& sizes, Values values,
                   const std::vector<int>& hosts) {
  const Plan plan(seed, ranks, sizes, values);
  const std::vector<Bytes> inputs = plan.inputs(rank);
  const std::vector<Bytes> outputs = plan.outputs(rank, hosts);
  dtype_ = plan.dtype;

  Random random(seed * 1031 + rank);
  std::size_t end = 0;
  const auto gap = [&] { end += size_of(dtype_) * (1 + random.below(5)); };
  const auto place = [&](const std::vector<Bytes>& blocks) {
    Placement placement{{}, blocks.size() < 2 || random.below(2) == 0};
    gap();
    for (const Bytes& block : blocks) {
      if (!placement.flat) gap();
      placement.offsets.push_back(std::exchange(end, end + block.size()));
    }
    return placement;
  };
  Placement in = place(inputs);
  Placement out = place(outputs);
  gap();

  const bool in_place =
      !inputs.empty() && !outputs.empty() && random.below(2) == 0 && (plan.kind != Kind::all_to_all || !plan.uneven);
  if (in_place && inputs.size() == outputs.size()) out = in;
  if (in_place && inputs.size() < outputs.size()) in.offsets[0] = out.offsets[rank];
  if (in_place && inputs.size() > outputs.size()) out.offsets[0] = in.offsets[rank];

  const auto write = [](Bytes& memory, const Placement& placement, const std::vector<Bytes>& blocks) {
    for (std::size_t i = 0; i < blocks.size(); ++i) std::ranges::copy(blocks[i], &memory[placement.offsets[i]]);
  };
  memory_.assign(end, std::byte{0x3a});
  write(memory_, in, inputs);
  if (plan.kind == Kind::broadcast && rank == plan.root) write(memory_, out, outputs);
  place_ = memory_;
  expected_ = memory_;
  write(expected_, out, outputs);

  call_ = {plan.kind, view<void>(memory_, out, outputs, dtype_), view<const void>(memory_, in, inputs, dtype_),
           plan.op == Op::premul_sum ? Reduction::premul_sum(plan.factor(rank)) : plan.op, plan.root};
  title_ = fmt::format("seed {}: {} {}[{}{}] {} root {}{}", seed, name(plan.kind), name(dtype_), plan.counts[0],
                       plan.uneven ? ", ..." : "", name(plan.op), plan.root, in_place ? ", in place" : "");
}

void Scenario::move_to(std::span<std::byte> place) {
  const auto move = [&](auto& buffer) {
    if (buffer.data != nullptr)
      buffer.data = place.data() + (static_cast<const std::byte*>(buffer.data) - place_.data());
  };
  move(call_.input.flat);
  move(call_.output.flat);
  std::ranges::for_each(call_.input.list, move);
  std::ranges::for_each(call_.output.list, move);
  std::ranges::copy(place_, place.begin());
  place_ = place.first(place_.size());
}

testing::AssertionResult Scenario::verify() const {
  if (std::memcmp(place_.data(), expected_.data(), place_.size()) == 0) return testing::AssertionSuccess();
  const Bytes got = reference::without_payloads(dtype_, Bytes(place_.begin(), place_.end()));
  const auto differs = std::ranges::mismatch(got, reference::without_payloads(dtype_, expected_)).in1;
  if (differs == got.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << title_ << ": byte " << differs - got.begin() << " of " << got.size()
                                     << " is wrong";
}

}  // namespace colligo::test
