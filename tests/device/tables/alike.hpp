// Compares what a plugin declares with the vendor's header. The files here are only compiled.
#pragma once

#include <type_traits>

namespace colligo::test {

/// How a value is passed. Handles, addresses and 64-bit counts are alike, and so are enumerations and `int`.
template <class T>
using Passed =
    std::integral_constant<std::size_t, sizeof(T) * 4 + std::is_class_v<T> * 2 + std::is_floating_point_v<T>>;

template <class Theirs, class Ours>
constexpr bool passed_alike() {
  // Where both say what data a pointer leads to, that must match too.
  if constexpr (std::is_pointer_v<Theirs> && std::is_pointer_v<Ours> && std::is_object_v<std::remove_pointer_t<Ours>>) {
    return passed_alike<std::remove_pointer_t<Theirs>, std::remove_pointer_t<Ours>>();
  } else {
    return std::is_same_v<Passed<Theirs>, Passed<Ours>>;
  }
}

template <class Theirs, class Ours>
inline constexpr bool alike = false;

template <class A, class... As, class B, class... Bs>
requires(sizeof...(As) ==
         sizeof...(Bs)) inline constexpr bool alike<A (*)(As...), B (*)(Bs...)> = passed_alike<A, B>() &&
                                                                                  (passed_alike<As, Bs>() && ...);

static_assert(alike<long (*)(long*, unsigned), void* (*)(void**, int)>);
static_assert(!alike<int (*)(int), int (*)(long)> && !alike<int (*)(int*), int (*)(long*)>);
static_assert(!alike<int (*)(int), int (*)(int, int)> && !alike<int (*)(float), int (*)(int)>);

template <class Theirs, class Ours>
constexpr bool same(Theirs theirs, Ours ours) {
  return static_cast<long>(theirs) == static_cast<long>(ours);
}

}  // namespace colligo::test

/// For a table of functions, where `Table` is the struct that they fill.
#define CHECK_FUNCTION(member, symbol, ...) static_assert(alike<decltype(&::symbol), decltype(Table::member)>, #symbol);

/// For the numbers that all of NCCL's kin share.
#define CHECK_VENDOR_NUMBERS(prefix)                                                                         \
  using enum device::VendorType;                                                                             \
  using enum device::VendorOp;                                                                               \
  static_assert(same(prefix##Int8, int8) && same(prefix##Uint8, uint8) && same(prefix##Int32, int32));       \
  static_assert(same(prefix##Uint32, uint32) && same(prefix##Int64, int64) && same(prefix##Uint64, uint64)); \
  static_assert(same(prefix##Float16, float16) && same(prefix##Bfloat16, bfloat16));                         \
  static_assert(same(prefix##Float32, float32) && same(prefix##Float64, float64));                           \
  static_assert(same(prefix##Sum, sum) && same(prefix##Prod, product) && same(prefix##Avg, avg));            \
  static_assert(same(prefix##Max, max) && same(prefix##Min, min));                                           \
  static_assert(same(prefix##Success, 0) && same(prefix##ScalarHostImmediate, device::vendor_host_scalar))
