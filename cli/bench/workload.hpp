#pragma once

#include <colligo/group.hpp>
#include <cstddef>
#include <memory>
#include <vector>

#include "bench/pattern.hpp"
#include "bench/plan.hpp"

namespace colligo::cli {

/// The page-aligned buffers that serve every cell of a plan.
struct BenchMemory {
  using Block = std::shared_ptr<void>;

  BenchMemory(const BenchPlan& plan, const Group& group);

  Block input;
  Block output;
  Block pool;  ///< For a `Loop`. Null if the plan has none.
};

/// One cell's collective on this rank; a subject for `measure_microseconds`.
///
/// The root is rank 0 and the op is a sum. broadcast and all_reduce work in place. Where the elements do not divide
/// by the ranks, the first blocks take one more, so that the size is always the one that was asked for.
class Workload {
 public:
  Workload(Group group, Cell cell, Dtype dtype, const BenchMemory& memory);

  void rewrite(int index) const;
  void barrier() const { group_.barrier(); }
  void call() const;
  double slowest(double value) const;

  /// Makes one call on values drawn from `seed`, and throws Error if any element of this rank's result is wrong.
  void verify(unsigned seed) const;

 private:
  /// Where rank `rank`'s block starts in the whole vector.
  std::size_t start(int rank) const;
  std::size_t count(int rank) const { return start(rank + 1) - start(rank); }
  void expect(const Pattern& pattern, std::size_t pattern_first, Buffer result, std::size_t first,
              std::size_t elements) const;

  Group group_;
  Cell cell_;
  Buffer input_;   // The whole vector.
  Buffer output_;  // The same size, except in all_to_all: this rank's `count` from every rank.
  Buffer input_block_;
  Buffer output_block_;
  ConstBlocks input_blocks_;
  Blocks output_blocks_;
};

}  // namespace colligo::cli
