#pragma once

#include <colligo/buffer.hpp>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>

namespace colligo {

/// Integers wrap. `min` and `max` propagate NaN. On bool, `sum` is "or" and `product` is "and".
enum class Op : std::uint8_t {
  sum,
  product,
  min,         ///< Not for complex numbers.
  max,         ///< Not for complex numbers.
  avg,         ///< Not for bool. Integers are summed, and then divided toward zero.
  premul_sum,  ///< Floating point and complex; see `Reduction::premul_sum`.
  bit_and,     ///< Integers and bool.
  bit_or,      ///< Integers and bool.
  bit_xor,     ///< Integers and bool.
  custom,      ///< See `Reduction::custom`.
};

COLLIGO_API std::string_view name(Op op);

/// An `Op`, with the factor or the function that it needs.
struct Reduction {
  /// The caller's own operation. It is applied along the same tree as a sum, so it need not commute.
  struct Function {
    /// Sets `out[i]` to `left[i]` combined with `right[i]`, for `count` elements. `out` may be `left` or `right`.
    std::function<void(const void* left, const void* right, void* out, std::size_t count)> combine;
    std::size_t element_size = 0;  ///< In bytes, at most 256.
    std::string name;              ///< Compared between ranks, to detect different functions.
    Dtype dtype = Dtype::bytes;    ///< The dtype that `combine` expects; `bytes` accepts any.
  };

  Op op = Op::sum;
  double factor = 1;
  std::shared_ptr<const Function> function;

  Reduction(Op operation = Op::sum) : op(operation) {}

  /// Multiplies this rank's input by `factor`, then sums. Each rank may give its own factor.
  static Reduction premul_sum(double factor) {
    Reduction reduction(Op::premul_sum);
    reduction.factor = factor;
    return reduction;
  }

  static Reduction custom(Function function) {
    Reduction reduction(Op::custom);
    reduction.function = std::make_shared<const Function>(std::move(function));
    return reduction;
  }

  /// Reduces elements of type T with `T combine(T left, T right)`; `left` comes from the lower ranks.
  /// Ranks that give different names get a Mismatch.
  template <detail::Plain T, std::invocable<T, T> Combine>
  static Reduction custom(Combine combine, std::string name) {
    static_assert(alignof(T) <= 32, "elements in shared memory are aligned to at most 32 bytes");
    auto each = [combine = std::move(combine)](const void* left, const void* right, void* out, std::size_t count) {
      for (std::size_t i = 0; i < count; ++i) {
        static_cast<T*>(out)[i] = combine(static_cast<const T*>(left)[i], static_cast<const T*>(right)[i]);
      }
    };
    return custom({each, sizeof(T), std::move(name), dtype_of<T>});
  }
};

}  // namespace colligo
