#include "util/metadata.hpp"

#include <fmt/format.h>

#include "util/digest.hpp"
#include "util/rank_format.hpp"

namespace colligo {
namespace {

std::size_t elements_in(const ConstBuffer& buffer, std::size_t count) {
  return buffer.grain > 1 ? count / buffer.grain : count;
}

/// Whether `coarse` results from multiplying runs of adjacent dimensions of `fine`.
bool is_merged(const BlockShape& coarse, const BlockShape& fine) {
  std::size_t next = 0;
  return std::ranges::all_of(coarse.view(), [&](std::uint64_t length) {
    std::uint64_t product = 1;
    while (product < length && next < fine.dimensions) product *= fine.lengths[next++];
    return product == length;
  });
}

}  // namespace

std::string ElementType::text() const {
  if (!name.empty()) return std::string(name);
  return grain > 1 ? fmt::format("{}-byte structs", grain) : std::string(colligo::name(dtype));
}

bool compatible(const ElementType& one, const ElementType& other) {
  if (one.plain_bytes() || other.plain_bytes()) return true;
  if ((one.dtype == Dtype::uint8 && other.grain > 1) || (other.dtype == Dtype::uint8 && one.grain > 1)) return true;
  if (one.dtype != other.dtype || one.grain != other.grain) return false;
  return one.name == other.name || (one.dtype == Dtype::bytes && (one.name.empty() || other.name.empty()));
}

std::string abbreviate(std::string_view name) {
  if (name.size() <= max_type_name) return std::string(name);
  const std::string end = fmt::format("... #{:016x}", Digest().add(name).value());
  return std::string(clip(name, max_type_name - end.size())) + end;
}

BlockShape BlockShape::whole(const ConstBuffer& array) {
  BlockShape shape;
  if (array.metadata == nullptr || array.count == 0) return shape;
  for (const std::int64_t length : array.metadata->shape) {
    if (length > 1 && shape.dimensions < max_dimensions) shape.lengths[shape.dimensions++] = length;
  }
  if (shape.dimensions == 1) shape.dimensions = 0;
  return shape;
}

BlockShape BlockShape::cut(const ConstBuffer& array, std::size_t count) {
  const BlockShape all = whole(array);
  BlockShape shape;
  std::uint64_t rest = elements_in(array, count);
  if (all.dimensions == 0 || rest == 0) return shape;
  // Keep the trailing dimensions that the block holds whole. What remains of the count is its first dimension.
  std::size_t kept = all.dimensions;
  while (kept > 1 && rest % all.lengths[kept - 1] == 0) rest /= all.lengths[--kept];
  if (rest > 1 || kept == all.dimensions) shape.lengths[shape.dimensions++] = rest;
  for (const std::uint64_t length : all.view().subspan(kept)) shape.lengths[shape.dimensions++] = length;
  shape.row = 1;
  for (const std::uint64_t length : all.view().subspan(1)) shape.row *= length;
  return shape;
}

std::uint64_t BlockShape::hash() const {
  if (dimensions == 0) return 0;
  Digest digest;
  digest.add(dimensions == 1 ? row : 0);
  for (const std::uint64_t length : view()) digest.add(length);
  return digest.value();
}

bool compatible(const BlockShape& one, const BlockShape& other) {
  if (one.dimensions == 0 || other.dimensions == 0) return true;
  if (one.row == 0 && other.row == 0) return std::ranges::equal(one.view(), other.view());
  if (one.dimensions == 1 || other.dimensions == 1) return one.row == 0 || other.row == 0 || one.row == other.row;
  return is_merged(one, other) || is_merged(other, one);
}

std::string shape_text(const ConstBuffer& array) {
  if (array.metadata == nullptr || array.metadata->shape.size() < 2) {
    return fmt::format("({},)", elements_in(array, array.count));
  }
  return fmt::format("({})", fmt::join(array.metadata->shape, ", "));
}

}  // namespace colligo
