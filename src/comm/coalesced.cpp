#include "comm/coalesced.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "comm/arguments.hpp"
#include "device/memory.hpp"
#include "util/shape.hpp"

namespace colligo::comm {
namespace {

constexpr std::size_t pack_capacity = 256 << 10;

std::string check_member(const Call& call, int rank, int ranks) {
  std::string refusal = check_call(call, rank, ranks);
  if (!refusal.empty()) return refusal;
  if (const DeviceType memory = sample_of(call).device.type; memory != DeviceType::cpu) {
    return fmt::format("only host memory can be coalesced, not {} memory", name(memory));
  }
  if (call.backend == Backend::ccl) return "the backend \"ccl\" does not serve coalesced calls";
  device::check_host_memory(call, rank, refusal);
  return refusal;
}

struct MemberExtent {
  std::uintptr_t start;
  std::uintptr_t end;
  std::size_t member;
};

template <class Void>
void add_extents(std::vector<MemberExtent>& extents, const BasicBlocks<Void>& blocks, Side side, std::size_t member) {
  if (side == Side::unused) return;
  for (const auto& block : blocks.list.empty() ? std::span(&blocks.flat, 1) : std::span(blocks.list)) {
    const auto start = reinterpret_cast<std::uintptr_t>(block.data);
    if (block.count > 0) extents.push_back({start, start + block.size_bytes(), member});
  }
}

/// Checks that no call's output overlaps a buffer of another call, because packing reads inputs early and writes
/// outputs late. Each call has already passed `check_call`.
std::string check_independence(std::span<const Call> calls, int rank) {
  std::vector<MemberExtent> outputs;
  std::vector<MemberExtent> inputs;
  outputs.reserve(calls.size());
  for (std::size_t member = 0; member < calls.size(); ++member) {
    const Call& call = calls[member];
    const Shape shape = shape_of(call, rank);
    const bool in_place =
        shape.output == Side::single && shape.input == Side::single && call.output.flat.data == call.input.flat.data;
    add_extents(outputs, call.output, shape.output, member);
    if (!in_place) add_extents(inputs, call.input, shape.input, member);
  }
  const auto clash = [](const MemberExtent& output, const char* side, const MemberExtent& other) {
    return fmt::format("the output of calls[{}] overlaps the {} of calls[{}]", output.member, side, other.member);
  };

  if (!std::ranges::is_sorted(outputs, {}, &MemberExtent::start)) std::ranges::sort(outputs, {}, &MemberExtent::start);
  for (std::size_t i = 1; i < outputs.size(); ++i) {
    if (outputs[i].start < outputs[i - 1].end) return clash(outputs[i - 1], "output", outputs[i]);
  }
  for (const MemberExtent& input : inputs) {
    auto output = std::ranges::upper_bound(outputs, input.start, {}, &MemberExtent::end);
    for (; output != outputs.end() && output->start < input.end; ++output) {
      if (output->member != input.member) return clash(*output, "input", input);
    }
  }
  return {};
}

/// Whether `call` can be packed with others. All ranks must pack identically, so the choice may depend only on what the
/// signature covers. That excludes calls with counts that only some ranks know, with per-rank factors, or with a custom
/// reduction, of which only the name is compared.
bool may_pack(const Call& call) {
  if (is_reduction(call.kind)) return call.reduction.op != Op::premul_sum && call.reduction.op != Op::custom;
  return call.kind == Kind::broadcast || call.kind == Kind::all_gather;
}

/// Whether two calls can share a pack. Calls that do not reduce are packed as bytes, so their dtypes may differ.
bool alike(const Call& one, const Call& other) {
  if (one.kind != other.kind || (is_rooted(one.kind) && one.root != other.root)) return false;
  return !is_reduction(one.kind) ||
         (one.reduction.op == other.reduction.op && sample_of(one).dtype == sample_of(other).dtype);
}

/// The bytes that `call` takes in a pack: the input of a reduction, and otherwise the output. That side has the same
/// size on all ranks, and contains the other side when the call is in place.
std::size_t packed_bytes(const Call& call) {
  return is_reduction(call.kind) ? total_bytes(call.input) : total_bytes(call.output);
}

}  // namespace

std::string check_coalesced(std::span<const Call> calls, int rank, int ranks) {
  for (std::size_t member = 0; member < calls.size(); ++member) {
    const std::string refusal = check_member(calls[member], rank, ranks);
    if (!refusal.empty()) return fmt::format("calls[{}] ({}): {}", member, name(calls[member].kind), refusal);
  }
  return check_independence(calls, rank);
}

Coalescer::Coalescer(Run run, int rank, int ranks, std::size_t longest_packed)
    : run_(std::move(run)), rank_(rank), ranks_(ranks), longest_packed_(longest_packed) {}

/// How many of the first calls fit into one pack.
std::size_t Coalescer::count_packable(std::span<const Call> calls) const {
  if (calls.empty() || !may_pack(calls.front())) return 0;
  std::size_t count = 0;
  for (std::size_t total = 0; count < calls.size() && alike(calls.front(), calls[count]); ++count) {
    const std::size_t bytes = packed_bytes(calls[count]);
    total += bytes;
    if (bytes > longest_packed_ || total > pack_capacity) break;
  }
  return count;
}

/// Copies the inputs of `calls` into `scratch_`, runs one in-place call there, and copies the results out. Block r of
/// the scratch buffer holds block r of every call.
void Coalescer::run_packed(std::span<const Call> calls) {
  const Call& first = calls.front();
  const bool gathers = first.kind == Kind::all_gather;
  const bool scatters = first.kind == Kind::reduce_scatter;
  const bool broadcasts = first.kind == Kind::broadcast;
  const int blocks = gathers || scatters ? ranks_ : 1;
  const int own = gathers || scatters ? rank_ : 0;
  const auto input = [&](const Call& call, int block) -> ConstBytes {
    if (broadcasts) return bytes_of(call.output.flat);
    return bytes_of(scatters ? call.input.block(block, ranks_) : call.input.flat);
  };
  const auto output = [&](const Call& call, int block) {
    return bytes_of(gathers ? call.output.block(block, ranks_) : call.output.flat);
  };

  const Dtype dtype = is_reduction(first.kind) ? sample_of(first).dtype : Dtype::bytes;
  std::vector<Buffer> packed(blocks);
  std::byte* next = scratch_.take(pack_capacity).data();
  for (int block = 0; block < blocks; ++block) {
    const bool sent = broadcasts ? rank_ == first.root : !gathers || block == own;
    std::byte* const start = next;
    for (const Call& call : calls) {
      if (sent) put(next, input(call, block));
      next += gathers ? output(call, block).size() : input(call, block).size();
    }
    packed[block] = {start, static_cast<std::size_t>(next - start) / size_of(dtype), dtype};
  }

  run_({first.kind, gathers ? Blocks(packed) : packed[own], scatters ? ConstBlocks(packed) : packed[own],
        first.reduction.op, first.root});

  if (is_rooted(first.kind) && broadcasts == (rank_ == first.root)) return;
  for (int block = 0; block < blocks; ++block) {
    if (scatters && block != own) continue;
    const std::byte* from = bytes_of(packed[block]).data();
    for (const Call& call : calls) {
      const Bytes to = output(call, block);
      get(to, std::exchange(from, from + to.size()));
    }
  }
}

void Coalescer::run(std::span<const Call> calls) {
  if (count_packable(window(calls, 0, 1)) == 0) run_({.kind = Kind::barrier});
  while (!calls.empty()) {
    const std::size_t count = count_packable(calls);
    count > 0 ? run_packed(calls.first(count)) : run_(calls.front());
    calls = calls.subspan(std::max<std::size_t>(count, 1));
  }
}

}  // namespace colligo::comm
