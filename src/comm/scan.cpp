// A scan is made of other collectives. The first is an all_reduce whose name describes the scan, so that it matches
// only the same scan on other ranks. The data then moves by one all_gather if it is short. Otherwise one all_to_all
// gives each rank a slice of every input, and another returns the prefixes of that slice.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <colligo/error.hpp>
#include <colligo/scan.hpp>
#include <cstring>
#include <numeric>

#include "comm/arguments.hpp"
#include "comm/completion.hpp"
#include "kernels/reduce.hpp"
#include "util/digest.hpp"

namespace colligo {
namespace {

/// The bits of 1 and of the largest and the smallest value of a dtype. For a complex number, those of its real part.
struct Constants {
  std::uint64_t one, largest, smallest;
};

Constants constants_of(Dtype dtype) {
  using enum Dtype;
  if (dtype == boolean) return {1, 1, 0};
  if (dtype == float16) return {0x3C00, 0x7C00, 0xFC00};
  if (dtype == bfloat16) return {0x3F80, 0x7F80, 0xFF80};
  if (dtype == float32 || dtype == complex64) return {0x3F800000, 0x7F800000, 0xFF800000};
  if (dtype == float64 || dtype == complex128) return {0x3FFULL << 52, 0x7FFULL << 52, 0xFFFULL << 52};
  if (dtype >= uint8) return {1, UINT64_MAX, 0};
  const std::uint64_t sign = 1ULL << (8 * size_of(dtype) - 1);
  return {1, sign - 1, sign};
}

void fill_with_identity(const Buffer& output, Op op) {
  static_assert(std::endian::native == std::endian::little);
  if (op == Op::avg || op == Op::custom) return;
  const Constants constants = constants_of(output.dtype);
  std::array<std::uint64_t, 2> identity{};
  if (op == Op::product) identity[0] = constants.one;
  if (op == Op::min) identity[0] = constants.largest;
  if (op == Op::max) identity[0] = constants.smallest;
  if (op == Op::bit_and) identity[0] = output.dtype == Dtype::boolean ? 1 : UINT64_MAX;
  for (std::size_t i = 0; i < output.count; ++i) {
    std::memcpy(output.slice(i, 1).data, identity.data(), size_of(output.dtype));
  }
}

/// A digest of the dimensions other than 1, or 0 if the buffer is flat and so matches any shape.
std::uint64_t shape_digest(const ConstBuffer& buffer) {
  if (buffer.metadata == nullptr) return 0;
  Digest digest;
  int dimensions = 0;
  for (const std::int64_t length : buffer.metadata->shape) {
    if (length == 1) continue;
    digest.add(static_cast<std::uint64_t>(length));
    ++dimensions;
  }
  return dimensions > 1 ? digest.value() : 0;
}

std::uint64_t type_digest(const ConstBuffer& buffer) {
  return buffer.metadata == nullptr || buffer.metadata->type.empty() ? 0 : Digest().add(buffer.metadata->type).value();
}

class Scan {
 public:
  Scan(Group group, Buffer output, ConstBuffer input, Reduction op, ScanOptions options)
      : group_(std::move(group)),
        output_(output),
        input_(input),
        op_(std::move(op)),
        options_(std::move(options)),
        ranks_(group_.size()),
        contributions_(ranks_) {}

  /// The collective that compares the ranks' scans, and shares what may differ between them.
  Call first_call() {
    Call call = make_call(Kind::all_reduce, contributions_, contributions_);
    call.refusal = claim_buffers();
    if (!call.refusal.empty()) return call;
    contributions_[group_.rank()] = {std::bit_cast<std::uint64_t>(op_.factor), shape_digest(input_),
                                     type_digest(input_)};
    const auto merge = [](Contribution a, Contribution b) {
      return Contribution{a.factor | b.factor, a.shape | b.shape, a.type | b.type};
    };
    const std::string op = op_.op == Op::custom
                               ? fmt::format("{} on {} bytes", op_.function->name, op_.function->element_size)
                               : std::string(name(op_.op));
    call.reduction = Reduction::custom<Contribution>(
        merge, fmt::format("{}scan ({}) of {} {}", options_.exclusive ? "exclusive " : "", op, input_.count,
                           name(input_.dtype)));
    return call;
  }

  /// Follows the success of `first_call`.
  void finish() {
    constexpr std::size_t most_gathered = 64 << 10;
    try {
      // Only the all_gather carries shapes and types, so it also reports those that differ.
      const bool alike = all_match(&Contribution::shape) && all_match(&Contribution::type);
      alike&& input_.size_bytes() * ranks_ > most_gathered ? scan_slices() : scan_whole();
    } catch (const std::exception&) {
      group_.abort(comm::text_of(std::current_exception()));  // The other ranks must not wait for the rest.
      throw;
    }
    if (terms_of(group_.rank()) == 0) fill_with_identity(output_, op_.op);
  }

 private:
  struct Contribution {
    std::uint64_t factor = 0, shape = 0, type = 0;
  };

  /// Uninitialised elements, aligned as a custom reduction may need.
  struct Scratch {
    struct alignas(32) Block {
      std::array<std::byte, 32> bytes;
    };

    Scratch(std::size_t count, Dtype dtype)
        : blocks(std::make_unique_for_overwrite<Block[]>(count * size_of(dtype) / sizeof(Block) + 1)),
          buffer(blocks.get(), count, dtype) {}

    std::unique_ptr<Block[]> blocks;
    Buffer buffer;
  };

  Call make_call(Kind kind, Blocks output, ConstBlocks input) const {
    Call call{kind, std::move(output), std::move(input), {}, 0, options_.timeout, options_.backend};
    call.label.function = options_.function;
    return call;
  }

  /// Returns why the arguments cannot be used, or nothing.
  std::string claim_buffers() {
    std::string refusal = comm::check_call({Kind::all_reduce, output_, input_, op_}, group_.rank(), group_.size());
    if (!refusal.empty()) return refusal;
    if (input_.device.type != DeviceType::cpu) return "a scan takes only host memory";
    if (ranks_ > kernels::max_sources) return fmt::format("a scan takes at most {} ranks", kernels::max_sources);
    try {
      const ConstBuffer written = output_;
      claim_ = group_.claim({&written, 1}, {&input_, 1});
      return {};
    } catch (const InvalidArgument& error) {
      return error.what();
    }
  }

  bool all_match(std::uint64_t Contribution::*digest) const {
    const std::uint64_t highest = std::ranges::max(contributions_, {}, digest).*digest;
    return std::ranges::all_of(contributions_,
                               [&](const Contribution& one) { return one.*digest == 0 || one.*digest == highest; });
  }

  std::size_t terms_of(std::size_t rank) const { return options_.exclusive ? rank : rank + 1; }

  /// Reduces the first `terms` blocks of `blocks`, which are each as long as `out`.
  void reduce(const Buffer& out, const Buffer& blocks, std::size_t terms) const {
    if (terms == 0 || out.count == 0) return;
    std::vector<const std::byte*> sources(terms);
    std::vector<double> factors(terms);
    for (std::size_t rank = 0; rank < terms; ++rank) {
      sources[rank] = static_cast<const std::byte*>(blocks.data) + rank * out.size_bytes();
      factors[rank] = std::bit_cast<double>(contributions_[rank].factor);
    }
    kernels::reduce(out.dtype, op_,
                    {sources, factors.data(), static_cast<std::byte*>(out.data), nullptr, out.size_bytes()});
  }

  void scan_whole() const {
    Scratch inputs(input_.count * ranks_, input_.dtype);
    inputs.buffer.grain = input_.grain;
    group_.run(make_call(Kind::all_gather, inputs.buffer, input_));
    reduce(output_, inputs.buffer, terms_of(group_.rank()));
  }

  void scan_slices() const {
    // Slices hold whole elements of a custom reduction, and whole elements of the dtype.
    const std::size_t size = size_of(input_.dtype);
    const std::size_t unit = op_.op == Op::custom ? std::lcm(op_.function->element_size, size) / size : 1;
    const std::size_t units = input_.count / unit;
    std::vector<std::size_t> counts(ranks_);
    for (std::size_t rank = 0; rank < ranks_; ++rank) counts[rank] = (units + rank) / ranks_ * unit;
    const std::size_t own = counts[group_.rank()];

    const Scratch slices(own * ranks_, input_.dtype);
    std::vector<std::size_t> own_counts(ranks_, own);
    group_.run(make_call(Kind::all_to_all, {slices.buffer, own_counts}, {input_.slice(0, input_.count), counts}));
    // From the highest rank down, each prefix replaces a block that no lower prefix needs.
    for (std::size_t rank = ranks_; rank-- > 0;) {
      reduce(slices.buffer.slice(rank * own, own), slices.buffer, terms_of(rank));
    }
    // Rank 0 of an exclusive scan has no prefix, so its slices return to scratch memory.
    const bool has_prefix = terms_of(group_.rank()) > 0;
    const Scratch unused(has_prefix ? 0 : output_.count, output_.dtype);
    const Buffer target = has_prefix ? output_.slice(0, output_.count) : unused.buffer;
    group_.run(make_call(Kind::all_to_all, {target, counts}, {slices.buffer, own_counts}));
  }

  Group group_;
  Buffer output_;
  ConstBuffer input_;
  Reduction op_;
  ScanOptions options_;
  std::size_t ranks_;
  std::vector<Contribution> contributions_;
  std::shared_ptr<const void> claim_;
};

}  // namespace

void scan(const Group& group, Buffer output, ConstBuffer input, Reduction op, ScanOptions options) {
  Scan call(group, output, input, std::move(op), std::move(options));
  group.run(call.first_call());
  call.finish();
}

Work scan_async(const Group& group, Buffer output, ConstBuffer input, Reduction op, ScanOptions options) {
  auto call = std::make_shared<Scan>(group, output, input, std::move(op), std::move(options));
  const Work first = group.start(call->first_call());
  // The callback holds the scan's place in the group's order. It is also the scan's only owner, so the buffers are
  // released before the result is complete.
  return first.then([call = std::move(call)] { call->finish(); });
}

}  // namespace colligo
