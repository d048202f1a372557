#pragma once

#include <colligo/call.hpp>
#include <cstddef>
#include <vector>

#include "bench/bench.hpp"

namespace colligo::cli {

/// One row of the results. `bytes` is the whole vector, such as all_gather's output or reduce_scatter's input.
struct Cell {
  Kind kind;
  std::size_t bytes;
};

struct BenchPlan {
  Dtype dtype;
  std::vector<Cell> cells;
  std::size_t largest = 0;  ///< Of the cells' sizes.
  bool shared = false;      ///< The buffers come from `Group::allocate`.
};

constexpr bool reduces(Kind kind) {
  return kind == Kind::reduce || kind == Kind::all_reduce || kind == Kind::reduce_scatter;
}

/// Throws InvalidArgument, naming the flag, for whatever could not run.
BenchPlan plan_bench(const BenchOptions& options);

}  // namespace colligo::cli
