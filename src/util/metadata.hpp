// The rules by which two buffers' element types and shapes match.
#pragma once

#include <algorithm>
#include <array>
#include <colligo/buffer.hpp>
#include <string>
#include <string_view>

namespace colligo {

/// A buffer's element type: its dtype, struct size and type name.
struct ElementType {
  Dtype dtype = Dtype::bytes;
  std::uint32_t grain = 1;
  std::string_view name{};  ///< From `Metadata::type`.

  static ElementType of(const ConstBuffer& buffer) {
    return {buffer.dtype, std::max(buffer.grain, 1U), buffer.metadata != nullptr ? buffer.metadata->type : ""};
  }

  /// Whether there is more to compare than the dtype.
  bool refined() const { return grain > 1 || !name.empty(); }
  bool plain_bytes() const { return dtype == Dtype::bytes && !refined(); }
  /// "float32", "float8_e5m2", "12-byte structs".
  std::string text() const;
};

/// Plain bytes match any type, and uint8 matches any struct, as Python's `bytes` and C++'s byte vectors have that
/// dtype. A struct without a name, as in C++, matches any type in bytes that has its size.
bool compatible(const ElementType& one, const ElementType& other);

inline constexpr std::size_t max_type_name = 240;

/// `name` in at most `max_type_name` bytes, for sending. Different names stay different.
std::string abbreviate(std::string_view name);

/// The shape of an array, or of a block cut from one, without its dimensions of 1.
///
/// It has no dimensions if it says nothing about where the elements belong: the array is flat or empty, or its shape is
/// unknown. Only a block has one dimension, as the blocks of a 2x6 array that is cut in two.
struct BlockShape {
  static constexpr std::size_t max_dimensions = 52;  // A buffer has at most 2^52 elements.

  static BlockShape whole(const ConstBuffer& array);
  /// The shape of `count` elements of the dtype that are cut from `array` along its first dimension. Arrays of 2x3
  /// blocks give 2x3, whether they are stacked (n x 2 x 3) or concatenated (2n x 3).
  static BlockShape cut(const ConstBuffer& array, std::size_t count);

  std::span<const std::uint64_t> view() const { return std::span(lengths).first(dimensions); }
  /// Equal for shapes that are equal, and 0 without dimensions.
  std::uint64_t hash() const;

  std::uint64_t dimensions = 0;
  std::uint64_t row = 0;  ///< For a block: the elements in each row of its array. Otherwise 0.
  std::array<std::uint64_t, max_dimensions> lengths{};
};

/// Whether two shapes of equally many elements match. Whole arrays must be equal. A block may also merge adjacent
/// dimensions, so that arrays of 2x3x4 can be gathered in one of 6n x 4. A block of one dimension matches any whole
/// array, and a block that was cut from equally long rows.
bool compatible(const BlockShape& one, const BlockShape& other);

/// The shape as the caller gave it: "(2, 1, 3)". If there is none, that of a flat array.
std::string shape_text(const ConstBuffer& array);

}  // namespace colligo
