// Views of the caller's memory. They own nothing: the memory must outlive the call that uses it.
#pragma once

#include <bit>
#include <colligo/common.hpp>
#include <colligo/device.hpp>
#include <complex>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

namespace colligo {

/// `bytes` has no arithmetic: it serves calls that only move data, and the caller's own reductions.
enum class Dtype : std::uint8_t {
  bytes,
  boolean,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  complex64,
  complex128,
};

COLLIGO_API std::string_view name(Dtype dtype);

constexpr std::size_t size_of(Dtype dtype) {
  using enum Dtype;
  if (dtype == int16 || dtype == uint16 || dtype == float16 || dtype == bfloat16) return 2;
  if (dtype == int32 || dtype == uint32 || dtype == float32) return 4;
  if (dtype == int64 || dtype == uint64 || dtype == float64 || dtype == complex64) return 8;
  return dtype == complex128 ? 16 : 1;
}

/// The bits of the 16-bit floats, for which C++20 has no type.
struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

/// The dtype of a C++ type. `char`, `std::byte` and the caller's own structs are `bytes`.
template <class T>
inline constexpr Dtype dtype_of = [] {
  if (std::same_as<T, bool>) return Dtype::boolean;
  if (std::integral<T> && !std::same_as<T, char> && sizeof(T) <= 8) {
    const Dtype narrowest = std::is_signed_v<T> ? Dtype::int8 : Dtype::uint8;
    return static_cast<Dtype>(static_cast<int>(narrowest) + std::countr_zero(sizeof(T)));
  }
  if (std::same_as<T, Float16>) return Dtype::float16;
  if (std::same_as<T, BFloat16>) return Dtype::bfloat16;
  if (std::same_as<T, float>) return Dtype::float32;
  if (std::same_as<T, double>) return Dtype::float64;
  if (std::same_as<T, std::complex<float>>) return Dtype::complex64;
  if (std::same_as<T, std::complex<double>>) return Dtype::complex128;
  return Dtype::bytes;
}();

/// An array's shape and element type, which ranks compare. It owns nothing: both it and the memory that it refers to
/// must outlive the call.
struct Metadata {
  /// The dimensions in C order, or none. They multiply to the number of elements, or of structs.
  std::span<const std::int64_t> shape{};
  /// The name of an element type that `Dtype` lacks, such as "float8_e5m2", or none.
  std::string_view type{};
};

template <class Void>
struct BasicBuffer;

namespace detail {

template <class Range>
using ElementOf = std::remove_reference_t<std::ranges::range_reference_t<Range>>;

// Pointers and views are trivially copyable too, but mean nothing in another process.
template <class T>
concept Plain = std::is_trivially_copyable_v<T> && !std::is_pointer_v<T> && !std::ranges::range<T> &&
                !std::same_as<T, BasicBuffer<void>> && !std::same_as<T, BasicBuffer<const void>>;

// A temporary container is refused: an asynchronous call would outlive it.
template <class Range, class Void>
concept FlatRange = std::ranges::contiguous_range<Range> && std::ranges::borrowed_range<Range> &&
                    Plain<std::remove_cv_t<ElementOf<Range>>> && std::convertible_to < ElementOf<Range>
*, Void* > ;

}  // namespace detail

/// Contiguous elements. Converts from a vector, array or span, which gives its count and dtype.
template <class Void>
struct BasicBuffer {
  Void* data = nullptr;
  std::size_t count = 0;
  Dtype dtype = Dtype::bytes;
  /// For a buffer of structs, whose `count` is in bytes: the size of one struct. Ranks compare it, and a block boundary
  /// never splits a struct.
  std::uint32_t grain = 1;
  Device device;
  const Metadata* metadata = nullptr;

  BasicBuffer() = default;
  BasicBuffer(Void* start, std::size_t elements, Dtype type, Device where = {})
      : data(start), count(elements), dtype(type), device(where) {}

  template <detail::FlatRange<Void> Range>
  BasicBuffer(Range&& range)  // NOLINT(bugprone-forwarding-reference-overload): the concept excludes buffers
      : data(std::ranges::data(range)), dtype(dtype_of<std::remove_cv_t<detail::ElementOf<Range>>>) {
    grain = static_cast<std::uint32_t>(sizeof(detail::ElementOf<Range>) / size_of(dtype));
    count = std::ranges::size(range) * grain;
  }

  template <std::same_as<void> Mutable>
  requires std::is_const_v<Void> BasicBuffer(const BasicBuffer<Mutable>& other)
      : BasicBuffer(other.data, other.count, other.dtype, other.device) {
    grain = other.grain;
    metadata = other.metadata;
  }

  std::size_t size_bytes() const { return count * size_of(dtype); }

  /// `elements` elements of the dtype, starting with element `first`, without grain or metadata. Unchecked.
  BasicBuffer slice(std::size_t first, std::size_t elements) const {
    return {reinterpret_cast<Void*>(reinterpret_cast<std::uintptr_t>(data) + first * size_of(dtype)), elements, dtype,
            device};
  }
};

using Buffer = BasicBuffer<void>;
using ConstBuffer = BasicBuffer<const void>;

/// One block for each rank, in rank order.
template <class Void>
struct BasicBlocks {
  BasicBuffer<Void> flat;  ///< All blocks end to end. They are equal in length unless `list` divides the buffer.
  std::vector<BasicBuffer<Void>> list;  ///< The blocks one by one, or empty.

  BasicBlocks() = default;

  /// A flat buffer of equal blocks.
  template <std::convertible_to<BasicBuffer<Void>> Flat>
  BasicBlocks(Flat&& whole)  // NOLINT(bugprone-forwarding-reference-overload): the concept excludes blocks
      : flat(std::forward<Flat>(whole)) {}

  /// A flat buffer of uneven blocks. The counts are of the range's elements, and must add up to its size.
  BasicBlocks(BasicBuffer<Void> whole, const std::vector<std::size_t>& counts) : flat(whole) {
    list.reserve(counts.size());
    std::size_t first = 0;
    for (const std::size_t count : counts) {
      list.push_back(whole.slice(first, count * whole.grain));
      first += count * whole.grain;
    }
  }

  /// A list of buffers, such as a vector of vectors. They may differ in length.
  template <std::ranges::range List>
  requires std::convertible_to<std::ranges::range_reference_t<List>, BasicBuffer<Void>> &&
      (std::ranges::borrowed_range<List> || std::convertible_to<std::ranges::range_value_t<List>, BasicBuffer<Void>>)
          BasicBlocks(List&& buffers) {  // NOLINT(bugprone-forwarding-reference-overload): blocks are no range
    for (auto&& buffer : buffers) list.emplace_back(buffer);
  }

  /// The block of rank `rank` among `ranks`. Unchecked.
  BasicBuffer<Void> block(int rank, int ranks) const {
    if (!list.empty()) return list[static_cast<std::size_t>(rank)];
    const std::size_t each = flat.count / static_cast<std::size_t>(ranks);
    return flat.slice(each * static_cast<std::size_t>(rank), each);
  }
};

using Blocks = BasicBlocks<void>;
using ConstBlocks = BasicBlocks<const void>;

}  // namespace colligo
