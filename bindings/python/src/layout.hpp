// Where the elements of a strided host array lie.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace colligo::python {

/// An array as *runs* of contiguous bytes, in the C order of its elements. A column of a matrix has a run for each
/// element, and a contiguous array is one run.
class Layout {
 public:
  Layout() = default;
  /// `strides` count in units of `stride_unit` bytes. The array is not empty.
  Layout(void* data, std::size_t element_size, std::span<const std::int64_t> shape, const std::int64_t* strides,
         std::size_t stride_unit);

  /// For one that is still empty.
  void set_contiguous(void* data, std::size_t bytes) {
    data_ = static_cast<std::byte*>(data);
    run_ = bytes;
  }

  bool strided() const { return !axes_.empty(); }

  /// Copies the array to contiguous memory.
  void pack(std::byte* to) const;
  /// Copies `bytes` contiguous bytes to the array's first elements.
  void unpack(const std::byte* from, std::size_t bytes) const;

  /// Whether the two share a byte. This is exact, so two columns of a matrix do not overlap.
  bool overlaps(const Layout& other) const;
  /// Whether two of its elements share a byte, as with a stride of 0.
  bool overlaps_itself() const;

 private:
  struct Axis {
    std::int64_t length, stride;
  };

  /// Calls `visit(first run, innermost axis)` for each index of the outer axes.
  template <class Visit>
  void for_each_row(Visit& visit, std::byte* first, std::size_t axis = 0) const;
  std::vector<std::intptr_t> sorted_runs() const;

  std::byte* data_ = nullptr;
  std::size_t run_ = 0;
  std::vector<Axis> axes_;    // Over the runs, outermost first.
  std::int64_t lowest_ = 0;   // The offset of the run with the lowest address.
  std::int64_t highest_ = 0;  // And with the highest.
};

}  // namespace colligo::python
