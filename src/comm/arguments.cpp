#include "comm/arguments.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "coll/operands.hpp"
#include "kernels/reduce.hpp"
#include "p2p/packet.hpp"
#include "util/shape.hpp"

namespace colligo::comm {
namespace {

template <class... Values>
[[noreturn, gnu::cold, gnu::noinline]] void reject(fmt::format_string<Values...> format, Values... values) {
  throw ArgumentError{fmt::format(format, std::move(values)...)};
}

template <class Checks>
std::string error_from(Checks checks) {
  try {
    checks();
    return {};
  } catch (ArgumentError& objection) {
    return std::move(objection.text);
  }
}

void check_rank(std::string_view role, int rank, int ranks) {
  if (rank < 0 || rank >= ranks) reject("{} {} is out of range for a group of {}", role, rank, ranks);
}

void check_timeout(std::optional<Duration> timeout) {
  if (timeout && *timeout <= Duration::zero()) reject("the timeout must be positive");
}

template <class Void>
void check_buffer(const BasicBuffer<Void>& buffer, std::string_view what) {
  constexpr std::size_t max_count = std::size_t{1} << 52;  // Beyond any address space, and far from overflow.
  if (buffer.dtype > Dtype::complex128) reject("the {} has an unknown dtype", what);
  if (buffer.count > max_count) reject("the {} has an impossible count, {}", what, buffer.count);
  if (buffer.data == nullptr && buffer.count > 0) reject("the {} is null but has a count of {}", what, buffer.count);
}

template <class Void>
[[gnu::always_inline]] inline void check_like(const BasicBuffer<Void>& buffer, const ConstBuffer& sample,
                                              std::string_view what) {
  check_buffer(buffer, what);
  if (buffer.dtype != sample.dtype) {
    reject("the buffers differ in dtype: the {} has {}, another {}", what, name(buffer.dtype), name(sample.dtype));
  }
  const Device& here = buffer.device;
  const Device& there = sample.device;
  if (here.type != there.type || (here.type != DeviceType::cpu && here.index != there.index)) {
    reject("the buffers are on different devices: the {} on {}:{}, another on {}:{}", what, name(here.type), here.index,
           name(there.type), there.index);
  }
}

template <class Void>
void check_side(const BasicBlocks<Void>& blocks, Side side, std::string_view what, const ConstBuffer& sample,
                int ranks) {
  if (side == Side::unused) return;
  const std::uint32_t grain = std::max(blocks.flat.grain, 1U);
  if (blocks.list.empty()) {
    check_like(blocks.flat, sample, what);
    if (side == Side::blocks && blocks.flat.count % (std::size_t{grain} * ranks) != 0) {
      reject("the {} has {} elements, which do not divide among {} ranks", what, blocks.flat.count / grain, ranks);
    }
    return;
  }
  if (side == Side::single) reject("the {} must be one buffer, not a list", what);
  if (std::ssize(blocks.list) != ranks) reject("the {} has {} blocks for {} ranks", what, blocks.list.size(), ranks);
  std::size_t total = 0;
  for (const auto& block : blocks.list) {
    check_like(block, sample, what);
    total += block.count;
  }
  const bool divided = blocks.flat.data != nullptr || blocks.flat.count > 0;
  if (divided && total != blocks.flat.count) {
    reject("the {} has {} elements, but its counts add up to {}", what, blocks.flat.count / grain, total / grain);
  }
}

void check_reduction(const Call& call, Dtype dtype) {
  const Reduction& reduction = call.reduction;
  if (reduction.op > Op::custom || !kernels::supports(dtype, reduction.op)) {
    reject("{} is not defined for {}", name(reduction.op), name(dtype));
  }
  if (reduction.op != Op::custom) return;
  if (!reduction.function || !reduction.function->combine) reject("the custom reduction has no function");
  if (const Dtype own = reduction.function->dtype; own != Dtype::bytes && dtype != Dtype::bytes && own != dtype) {
    reject("the custom reduction is for {}, not {}", name(own), name(dtype));
  }
  const std::size_t element = reduction.function->element_size;
  if (element == 0 || element > kernels::max_element_size) {
    reject("a custom reduction's elements have 1 to {} bytes, not {}", kernels::max_element_size, element);
  }
  const auto check_whole = [&](const ConstBuffer& block) {
    if (block.size_bytes() % element != 0) {
      reject("{} bytes are not a whole number of the custom reduction's {}-byte elements", block.size_bytes(), element);
    }
  };
  if (call.kind != Kind::reduce_scatter) return check_whole(call.input.flat);
  check_whole(call.output.flat);
  std::ranges::for_each(call.input.list, check_whole);
}

struct Extent {
  Extent(const ConstBuffer& buffer, bool output)
      : start(reinterpret_cast<std::uintptr_t>(buffer.data)), end(start + buffer.size_bytes()), written(output) {}

  std::uintptr_t start;
  std::uintptr_t end;
  bool written;
};

/// Returns the block of `rank` if this side (input or output) has one for each rank, and otherwise its single buffer.
template <class Void>
BasicBuffer<Void> own(const BasicBlocks<Void>& blocks, Side side, int rank, int ranks) {
  return side == Side::blocks ? blocks.block(rank, ranks) : blocks.flat;
}

/// Rejects any overlap of an output with another buffer, except that it may coincide exactly with its in-place input.
[[gnu::noinline]] void check_overlap(const Call& call, Shape shape, int rank, int ranks) {
  std::vector<Extent> extents;
  for (int block = 0; block < ranks; ++block) {
    const ConstBuffer output = own(call.output, shape.output, block, ranks);
    const ConstBuffer input = own(call.input, shape.input, block, ranks);
    const bool has_output = block == rank || shape.output == Side::blocks;
    const bool has_input = block == rank || shape.input == Side::blocks;
    const bool in_place = has_output && input.data == output.data && input.count == output.count;
    if (has_output && output.count > 0) extents.emplace_back(output, true);
    if (has_input && input.count > 0 && !in_place) extents.emplace_back(input, false);
  }
  std::ranges::sort(extents, {}, &Extent::start);
  std::uintptr_t written_to = 0;
  std::uintptr_t read_to = 0;
  for (const Extent& extent : extents) {
    if (extent.written && extent.start < written_to) reject("blocks of the output overlap");
    if (extent.start < (extent.written ? read_to : written_to)) {
      reject("the input and the output partly overlap; in place, they must coincide exactly in this rank's block");
    }
    std::uintptr_t& reach = extent.written ? written_to : read_to;
    reach = std::max(reach, extent.end);
  }
}

void check_pair(const Call& call, Shape shape, int rank, int ranks) {
  const auto output = own(call.output, shape.output, rank, ranks);
  const auto input = own(call.input, shape.input, rank, ranks);
  if (output.count != input.count) {
    const auto part = [](Side side) { return side == Side::blocks ? "this rank's block of the " : "the "; };
    reject("{}output is too {}: it has {} elements, and {}input {}", part(shape.output),
           output.count < input.count ? "short" : "long", output.count, part(shape.input), input.count);
  }
  if (call.output.list.empty() && call.input.list.empty()) {
    const Extent written(call.output.flat, true);
    const Extent read(call.input.flat, false);
    if (output.data == input.data || written.end <= read.start || read.end <= written.start) return;
  }
  check_overlap(call, shape, rank, ranks);
}

[[gnu::noinline]] void check_shape(const ConstBuffer& array) {
  if (array.metadata == nullptr || array.metadata->shape.empty()) return;
  const std::span<const std::int64_t> shape = array.metadata->shape;
  std::size_t count = std::max(array.grain, 1U);
  bool fits = true;
  for (const std::int64_t length : shape) fits = fits && length >= 0 && !__builtin_mul_overflow(count, length, &count);
  if (!fits || count != array.count) {
    reject("the shape ({}) does not fit a buffer of {} elements", fmt::join(shape, ", "),
           array.count / std::max(array.grain, 1U));
  }
}

/// Checks that this rank's own buffers match each other in element type and shape.
[[gnu::noinline]] void check_metadata(const Call& call, int rank, int ranks) {
  const coll::Operands operands(call, rank, ranks);
  const ElementType type = operands.type();
  operands.for_each_array([&](const ConstBuffer& array) {
    check_shape(array);
    if (!type.refined() || compatible(ElementType::of(array), type)) return;
    reject("the buffers differ in dtype: one has {}, another {}", type.text(), ElementType::of(array).text());
  });
  const coll::Operand input = operands.input(rank);
  const coll::Operand output = operands.output(rank);
  if (input.array.metadata == nullptr || output.array.metadata == nullptr) return;
  if (input.array.metadata == output.array.metadata) return;
  const BlockShape from = input.shape();
  const BlockShape to = output.shape();
  if (from.dimensions > 1 && to.dimensions > 1 && !compatible(from, to)) {
    reject("the input has {}, but the output {}", input.text(), output.text());
  }
}

}  // namespace

[[gnu::flatten]] std::string check_call(const Call& call, int rank, int ranks) {
  if (!call.refusal.empty()) return call.refusal;
  const auto checks = [&] {
    if (call.kind > Kind::all_to_all) reject("there is no such collective");
    check_timeout(call.timeout);
    if (is_rooted(call.kind)) check_rank("root", call.root, ranks);
    const Shape shape = shape_of(call, rank);
    const ConstBuffer sample = sample_of(call);
    check_side(call.input, shape.input, "input", sample, ranks);
    check_side(call.output, shape.output, "output", sample, ranks);
    if (shape.input != Side::unused && shape.output != Side::unused) check_pair(call, shape, rank, ranks);
    if (is_reduction(call.kind)) check_reduction(call, sample.dtype);
    if (coll::may_have_metadata(call)) check_metadata(call, rank, ranks);
  };
  return error_from([&] { for_its_kind(call, checks); });
}

void check_message(const ConstBuffer& data, bool sending, int peer, int ranks, const MessageOptions& options) {
  check_timeout(options.timeout);
  check_timeout(options.wait_timeout);
  if (sending || peer != any_source) check_rank(sending ? "destination" : "source", peer, ranks);
  if (sending && options.tag == any_tag) reject("a send needs a tag of its own, and not any_tag");
  check_buffer(data, "buffer");
  if (sending && data.size_bytes() > p2p::Packet::max_bytes)
    reject("the buffer has an impossible count, {}", data.count);
  if (options.reserve && options.envelope == nullptr) reject("reserving a message needs an envelope for its ticket");
  if (options.lenient && data.device.type != DeviceType::cpu) reject("a lenient message must be in host memory");
  if (data.metadata != nullptr) check_shape(data);
}

bool overlap(const ConstBuffer& left, const ConstBuffer& right) {
  const Extent one(left, false);
  const Extent other(right, false);
  return std::max(one.start, other.start) < std::min(one.end, other.end);
}

std::string check_members(const std::vector<int>& members, int rank, int ranks) {
  return error_from([&] {
    std::vector<bool> listed(ranks);
    for (const int member : members) {
      check_rank("member", member, ranks);
      if (listed[member]) reject("rank {} is listed twice", member);
      listed[member] = true;
    }
    if (!listed[rank]) reject("only members make a subgroup, and rank {} is not listed", rank);
  });
}

}  // namespace colligo::comm
