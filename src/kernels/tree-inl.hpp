// The pairwise tree over whole vectors. Compiled once for each target, by targets.cpp.
#if defined(COLLIGO_KERNELS_TREE) == defined(HWY_TARGET_TOGGLE)
#ifdef COLLIGO_KERNELS_TREE
#undef COLLIGO_KERNELS_TREE
#else
#define COLLIGO_KERNELS_TREE
#endif

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "kernels/operations-inl.hpp"
#include "kernels/reduce.hpp"

HWY_BEFORE_NAMESPACE();
namespace colligo::kernels::HWY_NAMESPACE {

template <class Format, Op op>
class Tree {
 public:
  /// A `Kernel`.
  static std::size_t reduce(const Operands& operands, std::size_t first) {
    const std::size_t end = operands.bytes - (operands.bytes - first) % Format::step;
    if (operands.sources.size() == 2) {
      reduce_two(operands, first, end);
    } else {
      reduce_many(operands, first, end);
    }
    return end;
  }

 private:
  using Lane = hn::TFromD<typename Format::D>;
  using Value = decltype(Format::load(nullptr));

  static constexpr std::size_t fan_in = 4;  // How many sources are combined in registers at once.
  static constexpr std::size_t max_pending = std::bit_width(max_sources / fan_in - 1);
  static constexpr std::size_t block_steps = 2048 / sizeof(Value);

  // Leaf and Root hold local copies of the operands' fields, which the compiler would otherwise reload after every
  // store.
  struct Leaf {
    const std::byte* data;
    Lane factor;

    HWY_INLINE Value at(std::size_t offset) const {
      if constexpr (op == Op::premul_sum) return multiply(Format::load(data + offset), factor);
      return Format::load(data + offset);
    }
  };

  struct Root {
    std::byte* out;
    std::byte* copy;
    std::size_t divisor;

    HWY_INLINE void put(Value value, std::size_t offset) const {
      if constexpr (op == Op::avg) value = divide(value, static_cast<Lane>(static_cast<int>(divisor)));
      Format::store(value, out + offset);
      if (copy != nullptr) Format::store(value, copy + offset);
    }
  };

  static HWY_INLINE Root root_of(const Operands& operands) {
    return {operands.out, operands.copy, operands.divisor != 0 ? operands.divisor : operands.sources.size()};
  }

  static HWY_INLINE Leaf leaf(const Operands& operands, std::size_t index) {
    Leaf result{operands.sources[index], 1};
    if constexpr (op == Op::premul_sum) {
      // Replaces a NaN factor with the default NaN: `round_to_upper_half` needs NaNs to have no low payload bits.
      const double factor = operands.factors[index];
      result.factor = std::isnan(factor) ? std::numeric_limits<Lane>::quiet_NaN() : static_cast<Lane>(factor);
    }
    return result;
  }

  static HWY_INLINE void reduce_two(const Operands& operands, std::size_t first, std::size_t end) {
    const Leaf a = leaf(operands, 0);
    const Leaf b = leaf(operands, 1);
    const Root root = root_of(operands);
    for (std::size_t at = first; at < end; at += Format::step) root.put(combine<op>(a.at(at), b.at(at)), at);
  }

  // Reduces one block at a time, taking the sources in groups of four. The results of finished subtrees go on the stack
  // `pending`, which stays in the first-level cache. Subtrees of equal size merge, like carries in a binary counter.
  // The last group merges with the whole stack, and only then is the output written, so it may be any of the sources.
  static HWY_NOINLINE void reduce_many(const Operands& operands, std::size_t first, std::size_t end) {
    Value pending[max_pending][block_steps];
    const std::size_t count = operands.sources.size();
    const Root root = root_of(operands);
    const std::size_t block = count <= fan_in ? end - first : block_steps * Format::step;

    for (; first < end; first += block) {
      const std::size_t block_end = std::min(end, first + block);
      int depth = 0;
      for (std::size_t source = 0; source < count; source += fan_in) {
        const std::size_t leaves = std::min(fan_in, count - source);
        const bool last = source + leaves == count;
        const int level = last ? 0 : depth - std::countr_one(source / fan_in);
        const Leaf a = leaf(operands, source);
        const Leaf b = leaves > 1 ? leaf(operands, source + 1) : a;
        const Leaf c = leaves > 2 ? leaf(operands, source + 2) : a;
        const Leaf d = leaves > 3 ? leaf(operands, source + 3) : a;

        for (std::size_t at = first, i = 0; at < block_end; at += Format::step, ++i) {
          Value value = a.at(at);
          if (leaves > 1) value = combine<op>(value, b.at(at));
          if (leaves > 2) value = combine<op>(value, leaves > 3 ? combine<op>(c.at(at), d.at(at)) : c.at(at));
          for (int top = depth; top > level; --top) value = combine<op>(pending[top - 1][i], value);
          if (last) {
            root.put(value, at);
          } else {
            pending[level][i] = value;
          }
        }
        depth = level + 1;
      }
    }
  }
};

}  // namespace colligo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
