#include "layout.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace colligo::python {
namespace {

/// Copies `count` runs of `run` bytes. The commonest lengths are constants, so that each copy is one move.
void copy_runs(std::byte* to, std::int64_t to_stride, const std::byte* from, std::int64_t from_stride,
               std::int64_t count, std::size_t run) {
  const auto copy = [&](auto bytes) {
    for (std::int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_stride, from + i * from_stride, bytes);
  };
  switch (run) {
    case 1: return copy(std::integral_constant<std::size_t, 1>());
    case 2: return copy(std::integral_constant<std::size_t, 2>());
    case 4: return copy(std::integral_constant<std::size_t, 4>());
    case 8: return copy(std::integral_constant<std::size_t, 8>());
    case 16: return copy(std::integral_constant<std::size_t, 16>());
    default: return copy(run);
  }
}

}  // namespace

Layout::Layout(void* data, std::size_t element_size, std::span<const std::int64_t> shape, const std::int64_t* strides,
               std::size_t stride_unit)
    : data_(static_cast<std::byte*>(data)), run_(element_size) {
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    const std::int64_t length = shape[axis];
    const std::int64_t stride = strides[axis] * static_cast<std::int64_t>(stride_unit);
    if (length == 1) continue;
    if (axes_.empty() && stride == static_cast<std::int64_t>(run_)) {
      run_ *= static_cast<std::size_t>(length);
    } else {
      axes_.insert(axes_.begin(), {length, stride});
      (stride < 0 ? lowest_ : highest_) += (length - 1) * stride;
    }
  }
}

template <class Visit>
void Layout::for_each_row(Visit& visit, std::byte* first, std::size_t axis) const {
  if (axis + 1 >= axes_.size()) return visit(first, strided() ? axes_.back() : Axis{1, 0});
  for (std::int64_t i = 0; i < axes_[axis].length; ++i) for_each_row(visit, first + i * axes_[axis].stride, axis + 1);
}

void Layout::pack(std::byte* to) const {
  const auto run = static_cast<std::int64_t>(run_);
  auto copy = [&](const std::byte* row, Axis axis) {
    copy_runs(to, run, row, axis.stride, axis.length, run_);
    to += axis.length * run;
  };
  for_each_row(copy, data_);
}

void Layout::unpack(const std::byte* from, std::size_t bytes) const {
  const auto run = static_cast<std::int64_t>(run_);
  const std::byte* const end = from + bytes;
  auto copy = [&](std::byte* row, Axis axis) {
    const std::int64_t whole = std::min(axis.length, (end - from) / run);
    copy_runs(row, axis.stride, from, run, whole, run_);
    from += whole * run;
    if (whole == axis.length) return;
    std::copy(from, end, row + whole * axis.stride);  // The data ends inside this run.
    from = end;
  };
  for_each_row(copy, data_);
}

std::vector<std::intptr_t> Layout::sorted_runs() const {
  std::vector<std::intptr_t> starts;
  auto add = [&](const std::byte* row, Axis axis) {
    for (std::int64_t i = 0; i < axis.length; ++i)
      starts.push_back(reinterpret_cast<std::intptr_t>(row + i * axis.stride));
  };
  for_each_row(add, data_);
  if (!std::ranges::is_sorted(starts)) std::ranges::sort(starts);
  return starts;
}

bool Layout::overlaps(const Layout& other) const {
  const auto run = static_cast<std::int64_t>(run_);
  const auto other_run = static_cast<std::int64_t>(other.run_);
  const std::int64_t distance = reinterpret_cast<std::intptr_t>(other.data_) - reinterpret_cast<std::intptr_t>(data_);
  if (run == 0 || other_run == 0) return false;
  if (highest_ + run <= distance + other.lowest_ || distance + other.highest_ + other_run <= lowest_) return false;

  // All runs of an array start at one offset within a period that divides every stride. That tells columns apart.
  std::int64_t period = 0;
  for (const Axis& axis : axes_) period = std::gcd(period, axis.stride);
  for (const Axis& axis : other.axes_) period = std::gcd(period, axis.stride);
  if (period == 0) return true;
  const std::int64_t offset = (distance % period + period) % period;
  if (run <= offset && offset + other_run <= period) return false;

  const std::vector<std::intptr_t> ours = sorted_runs();
  const std::vector<std::intptr_t> theirs = other.sorted_runs();
  for (auto one = ours.begin(), another = theirs.begin(); one != ours.end() && another != theirs.end();) {
    if (*one + run <= *another) {
      ++one;
    } else if (*another + other_run <= *one) {
      ++another;
    } else {
      return true;
    }
  }
  return false;
}

bool Layout::overlaps_itself() const {
  // In any slice or transpose of a contiguous array, each stride spans all that the shorter strides reach.
  std::vector<Axis> axes = axes_;
  std::ranges::sort(axes, {}, [](Axis axis) { return std::abs(axis.stride); });
  const auto run = static_cast<std::int64_t>(run_);
  std::int64_t reach = run;
  bool nested = true;
  for (const Axis& axis : axes) {
    if (axis.stride == 0) return true;
    nested = nested && std::abs(axis.stride) >= reach;
    reach += (axis.length - 1) * std::abs(axis.stride);
  }
  if (nested) return false;
  const std::vector<std::intptr_t> starts = sorted_runs();
  return std::ranges::adjacent_find(starts, [run](auto one, auto next) { return next - one < run; }) != starts.end();
}

}  // namespace colligo::python
