#include "coll/signature.hpp"

#include <fmt/core.h>

#include "coll/operands.hpp"
#include "util/digest.hpp"
#include "util/shape.hpp"

namespace colligo::coll {
namespace {

/// Calls `visit` with the counts that all ranks know: one if the blocks are equal, however they were passed.
template <class Void, class Visit>
void visit_counts(const BasicBlocks<Void>& blocks, int ranks, Visit visit) {
  const std::size_t first = blocks.block(0, ranks).count;
  bool equal = true;
  for (const auto& block : blocks.list) equal = equal && block.count == first;
  if (equal) return visit(first);
  for (const auto& block : blocks.list) visit(block.count);
}

template <class Visit>
void visit_counts(const Call& call, int ranks, Visit visit) {
  if (call.kind == Kind::all_gather) return visit_counts(call.output, ranks, visit);
  if (call.kind == Kind::reduce_scatter) return visit_counts(call.input, ranks, visit);
  if (!has_private_counts(call.kind)) visit(sample_of(call).count);
}

/// The backend to put in the signature. It is `automatic` wherever the requested backend has no effect on the call.
Backend backend_of(const Call& call, DeviceType memory) {
  const Backend backend = call.backend.value_or(Backend::automatic);
  const bool has_choice =
      memory != DeviceType::cpu || is_transport(backend) || (backend == Backend::ccl && call.kind != Kind::barrier);
  return has_choice ? backend : Backend::automatic;
}

/// Hashes the shapes of the blocks that all ranks know, to the same value however equal blocks were passed.
std::uint64_t hash_shared_shapes(const Operands& operands, Kind kind, int ranks) {
  if (operands.uniform()) return operands.representative().shape().hash();
  Digest all;
  std::uint64_t first = 0;
  bool equal = true;
  for (int block = 0; block < ranks; ++block) {
    const std::uint64_t hash =
        (kind == Kind::all_gather ? operands.output(block) : operands.input(block)).shape().hash();
    if (block == 0) first = hash;
    equal = equal && hash == first;
    all.add(hash);
  }
  return equal ? first : all.value();
}

/// The shapes' share of the count checksum.
std::uint64_t sum_private_shapes(const Operands& operands, int rank, int ranks) {
  const bool uniform = operands.uniform();
  const std::uint64_t common = uniform ? operands.representative().shape().hash() : 0;
  const auto term = [&](std::uint64_t from, std::uint64_t to, Operand operand, const Operand& opposite) {
    // A block of a flat buffer matches any shape. Expect rows like those of this rank's other buffer, as is usual.
    if (!uniform && operand.is_cut && BlockShape::whole(operand.array).dimensions == 0) operand.array = opposite.array;
    const std::uint64_t hash = operand.count == 0 ? 0 : uniform ? common : operand.shape().hash();
    return hash == 0 ? 0 : Digest().add(hash).add(from << 32 | to).value();
  };
  std::uint64_t sum = 0;
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer == rank) continue;
    sum += term(rank, peer, operands.sent(peer), operands.output(rank)) -
           term(peer, rank, operands.expected(peer), operands.input(rank));
  }
  return sum;
}

/// Adds the element type and the shapes. Plain elements in flat buffers add nothing, with or without metadata.
[[gnu::noinline]] Signature add_metadata(Signature signature, const Call& call, int rank, int ranks) {
  const Operands operands(call, rank, ranks);
  if (const ElementType type = operands.type(); type.refined()) {
    signature.digest += Digest().add(type.name).add(type.grain).value();
  }
  bool shaped = false;
  operands.for_each_array([&](const ConstBuffer& array) { shaped = shaped || array.metadata != nullptr; });
  if (!shaped) return signature;
  if (has_private_counts(call.kind)) {
    signature.count_checksum += sum_private_shapes(operands, rank, ranks);
  } else {
    signature.digest += hash_shared_shapes(operands, call.kind, ranks);
  }
  return signature;
}

Signature signature_of(const Call& call, int rank, int ranks) {
  const ConstBuffer sample = sample_of(call);
  const bool reduces = is_reduction(call.kind);
  std::uint64_t fields = is_rooted(call.kind) ? call.root : 0;
  const auto pack = [&](auto field) { fields = fields << 8 | static_cast<std::uint8_t>(field); };
  pack(call.kind);
  pack(sample.dtype);
  pack(reduces ? call.reduction.op : Op::sum);
  pack(sample.device.type);
  pack(backend_of(call, sample.device.type));

  Digest digest;
  digest.add(fields);
  if (call.label.signature != 0) digest.add(call.label.signature);
  if (reduces && call.reduction.op == Op::custom) {
    digest.add(call.reduction.function->name).add(call.reduction.function->element_size);
  }
  visit_counts(call, ranks, [&](std::size_t count) { digest.add(count); });

  std::uint64_t count_checksum = 0;
  if (has_private_counts(call.kind)) {
    const auto hash = [](std::uint64_t from, std::uint64_t to, std::uint64_t count) {
      return Digest().add(from << 32 | to).add(count).value();
    };
    for (int peer = 0; peer < ranks; ++peer) {
      if (peer == rank) continue;
      const auto [sent, expected] = traffic(call, rank, peer, ranks);
      count_checksum += hash(rank, peer, sent) - hash(peer, rank, expected);
    }
  }
  const Signature signature{digest.value(), count_checksum};
  return may_have_metadata(call) ? add_metadata(signature, call, rank, ranks) : signature;
}

/// `describe`, in the words of the call's label.
std::string describe_by_label(const Call& call, int ranks) {
  const Label& label = call.label;
  std::string text = label.function;
  if (label.type == nullptr) {
    // The name of its reduction is all that tells one of the binding's own calls from another.
    const bool named = call.reduction.op == Op::custom && call.reduction.function->name != text;
    return named ? fmt::format("{}: {}", text, call.reduction.function->name) : text;
  }
  std::string counts;
  visit_counts(call, ranks, [&](std::size_t count) {
    counts +=
        fmt::format("{}{}", counts.empty() ? "" : ", ", count * size_of(sample_of(call).dtype) / label.type->size);
  });
  text += fmt::format(" {}", label.type->name);
  if (!counts.empty()) text += fmt::format("[{}]", counts);
  if (call.kind == Kind::all_gather || call.kind == Kind::reduce_scatter) text += " per rank";
  if (label.op != nullptr) text += fmt::format(" {}", label.op);
  if (is_rooted(call.kind)) text += fmt::format(" root {}", call.root);
  return text;
}

}  // namespace

Traffic traffic(const Call& call, int rank, int peer, int ranks) {
  const Shape shape = shape_of(call, rank);
  return {block_for(call.input, shape.input, call.root, peer, ranks).count,
          block_for(call.output, shape.output, call.root, peer, ranks).count};
}

[[gnu::flatten]] Signature sign(const Call& call, int rank, int ranks) {
  return for_its_kind(call, [&] { return signature_of(call, rank, ranks); });
}

Signature sign(std::span<const Call> calls, int rank, int ranks) {
  Digest digest;
  digest.add(~calls.size());  // Distinguishes a list from any single call.
  std::uint64_t count_checksum = 0;
  for (const Call& call : calls) {
    const Signature own = sign(call, rank, ranks);
    // Weight each call's checksum by its position, so that a surplus in one call cannot cancel a deficit in another.
    count_checksum += own.count_checksum * (digest.add(own.digest).value() | 1);
  }
  return {digest.value(), count_checksum};
}

std::string describe(const Call& call, int ranks) {
  if (call.label.function != nullptr) return describe_by_label(call, ranks);
  std::string text(name(call.kind));
  if (call.kind == Kind::barrier) {
    const Backend backend = backend_of(call, DeviceType::cpu);
    return backend == Backend::automatic ? text : fmt::format("{} by {}", text, name(backend));
  }

  const ConstBuffer sample = sample_of(call);
  std::string counts;
  visit_counts(call, ranks,
               [&](std::size_t count) { counts += fmt::format("{}{}", counts.empty() ? "" : ", ", count); });
  text += fmt::format(" {}", name(sample.dtype));
  if (!counts.empty()) text += fmt::format("[{}]", counts);
  if (call.kind == Kind::all_gather || call.kind == Kind::reduce_scatter) text += " per rank";
  if (is_reduction(call.kind)) {
    text += fmt::format(" {}", name(call.reduction.op));
    if (call.reduction.op == Op::custom) {
      text += fmt::format(" \"{}\" on {} bytes", call.reduction.function->name, call.reduction.function->element_size);
    }
  }
  if (is_rooted(call.kind)) text += fmt::format(" root {}", call.root);
  if (const DeviceType memory = sample.device.type;
      memory != DeviceType::cpu || backend_of(call, memory) != Backend::automatic) {
    text += fmt::format(" on {} by {}", name(memory), name(backend_of(call, memory)));
  }
  return text;
}

std::string describe(std::span<const Call> calls, int ranks, std::size_t limit) {
  std::string text = fmt::format("coalesced, {} call{}", calls.size(), calls.size() == 1 ? "" : "s");
  for (std::size_t member = 0; member < calls.size() && text.size() <= limit; ++member) {
    text += fmt::format("{} {}", member == 0 ? ':' : ';', describe(calls[member], ranks));
  }
  return text;
}

}  // namespace colligo::coll
