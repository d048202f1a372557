#include "coll/operands.hpp"

namespace colligo::coll {

Call without_metadata(Call call) {
  const auto strip = [](auto& buffer) {
    buffer.metadata = nullptr;
    buffer.grain = 1;
  };
  call.label.signature = 0;
  strip(call.input.flat);
  strip(call.output.flat);
  std::ranges::for_each(call.input.list, strip);
  std::ranges::for_each(call.output.list, strip);
  return call;
}

std::vector<Call> without_metadata(std::span<const Call> calls) {
  std::vector<Call> stripped;
  stripped.reserve(calls.size());
  for (const Call& call : calls) stripped.push_back(without_metadata(call));
  return stripped;
}

BlockShape Operand::shape() const {
  BlockShape shape = is_cut ? BlockShape::cut(array, count) : BlockShape::whole(array);
  if (shape.dimensions == 1 && !compares_rows) shape.dimensions = 0;
  return shape;
}

ElementType Operands::type() const {
  ElementType best{sample_of(call_).dtype};
  for_each_array([&](const ConstBuffer& array) {
    if (const auto own = ElementType::of(array); own.refined() && best.name.empty()) best = own;
  });
  return best;
}

bool Operands::uniform() const {
  return (sides_.input != Side::blocks || call_.input.list.empty()) &&
         (sides_.output != Side::blocks || call_.output.list.empty());
}

Operand Operands::representative() const {
  Operand first = input(rank_);
  Operand second = output(rank_);
  if (sides_.input == Side::unused || (first.is_cut && !second.is_cut)) std::swap(first, second);
  if (second.array.metadata == nullptr || second.array.metadata == first.array.metadata) return first;
  return first.shape().dimensions >= std::min<std::uint64_t>(second.shape().dimensions, 2) ? first : second;
}

Operand Operands::sent(int peer) const {
  return sides_.input == Side::blocks || peer == call_.root ? input(peer) : Operand();
}

Operand Operands::expected(int peer) const {
  return sides_.output == Side::blocks || peer == call_.root ? output(peer) : Operand();
}

}  // namespace colligo::coll
