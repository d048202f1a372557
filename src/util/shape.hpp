// Which of a call's buffers each kind of collective uses, and how.
#pragma once

#include <algorithm>
#include <colligo/call.hpp>

namespace colligo {

enum class Side : std::uint8_t { unused, single, blocks };

struct Shape {
  Side output;
  Side input;
};

constexpr bool is_rooted(Kind kind) {
  return kind == Kind::broadcast || kind == Kind::reduce || kind == Kind::gather || kind == Kind::scatter;
}

constexpr bool is_reduction(Kind kind) {
  return kind == Kind::reduce || kind == Kind::all_reduce || kind == Kind::reduce_scatter;
}

/// Returns `body()`, called from a separate switch case for each common kind. In a flattened caller, the compiler then
/// specialises each inlined copy and drops the branches for other kinds, which take much of a short call's time.
template <class Body>
auto for_its_kind(const Call& call, Body body) {
  switch (call.kind) {
    case Kind::broadcast: return body();  // NOLINT(bugprone-branch-clone): the copies are the point
    case Kind::all_reduce: return body();
    case Kind::all_gather: return body();
    case Kind::reduce_scatter: return body();
    case Kind::all_to_all: return body();
    default: return body();
  }
}

/// The shape of `call` on `rank`.
inline Shape shape_of(const Call& call, int rank) {
  using enum Side;
  const bool root = rank == call.root;
  switch (call.kind) {
    case Kind::barrier: break;
    case Kind::broadcast: return {single, unused};
    case Kind::reduce: return {root ? single : unused, single};
    case Kind::all_reduce: return {single, single};
    case Kind::gather: return {root ? blocks : unused, single};
    case Kind::all_gather: return {blocks, single};
    case Kind::scatter: return {single, root ? blocks : unused};
    case Kind::reduce_scatter: return {single, blocks};
    case Kind::all_to_all: return {blocks, blocks};
  }
  return {unused, unused};
}

/// Copies `buffer` one field at a time, and casts away const if `Void` is `void`. A plain copy uses wide loads, which
/// defeat store forwarding if the caller has just stored the fields one by one.
template <class Void, class Other>
BasicBuffer<Void> copy_by_field(const BasicBuffer<Other>& buffer) {
  BasicBuffer<Void> copy(const_cast<Void*>(buffer.data), buffer.count, buffer.dtype,
                         {buffer.device.type, buffer.device.index, buffer.device.stream});
  copy.grain = buffer.grain;
  copy.metadata = buffer.metadata;
  return copy;
}

/// Returns a buffer that every rank passes to this kind of call, from which to read the call's dtype and device.
inline ConstBuffer sample_of(const Call& call) {
  if (call.kind == Kind::barrier) return {};
  if (call.kind == Kind::broadcast || call.kind == Kind::scatter) return copy_by_field<const void>(call.output.flat);
  return copy_by_field<const void>(call.input.list.empty() ? call.input.flat : call.input.list.front());
}

/// The bytes of the longest buffer or block that `rank` has in the call.
inline std::size_t longest_block(const Call& call, int rank, int ranks) {
  std::size_t longest = 0;
  const auto measure = [&](const auto& blocks, Side side) {
    if (side == Side::unused) return;
    longest = std::max(longest, (side == Side::blocks ? blocks.block(0, ranks) : blocks.flat).size_bytes());
    for (const auto& block : blocks.list) longest = std::max(longest, block.size_bytes());
  };
  measure(call.input, shape_of(call, rank).input);
  measure(call.output, shape_of(call, rank).output);
  return longest;
}

/// The sum of the blocks' sizes.
template <class Void>
std::size_t total_bytes(const BasicBlocks<Void>& blocks) {
  std::size_t total = blocks.list.empty() ? blocks.flat.size_bytes() : 0;
  for (const auto& block : blocks.list) total += block.size_bytes();
  return total;
}

/// For a gather, scatter or all_to_all: the part of the input or output `blocks` that is exchanged with `peer`. It may
/// be empty.
template <class Void>
BasicBuffer<Void> block_for(const BasicBlocks<Void>& blocks, Side side, int root, int peer, int ranks) {
  if (side == Side::blocks) return blocks.block(peer, ranks);
  return side == Side::single && peer == root ? blocks.flat : BasicBuffer<Void>();
}

constexpr bool is_transport(Backend backend) {
  return backend == Backend::tcp || backend == Backend::ucx || backend == Backend::mpi;
}

/// The bytes that a reduction treats as one value.
inline std::size_t element_size(const Call& call) {
  return call.reduction.op == Op::custom ? call.reduction.function->element_size : size_of(sample_of(call).dtype);
}

}  // namespace colligo
