#pragma once

#include <colligo/call.hpp>
#include <cstddef>
#include <variant>
#include <vector>

#include "bench/bench.hpp"
#include "bench/loop.hpp"

namespace colligo::cli {

/// A collective's row of the results. `bytes` is the whole vector, such as all_gather's output or reduce_scatter's
/// input.
struct Cell {
  Kind kind;
  std::size_t bytes;
};

struct BenchPlan {
  Dtype dtype;
  std::vector<std::variant<Cell, LoopCell>> cells;
  std::size_t largest = 0;     ///< The largest `Cell::bytes`.
  bool shared = false;         ///< The buffers come from `Group::allocate`.
  std::size_t pool_bytes = 0;  ///< The most that any `LoopCell` needs.
};

constexpr bool reduces(Kind kind) {
  return kind == Kind::reduce || kind == Kind::all_reduce || kind == Kind::reduce_scatter;
}

/// Throws InvalidArgument, naming the flag, for whatever could not run.
BenchPlan plan_bench(const BenchOptions& options);

/// Throws InvalidArgument if a cell cannot run on this many ranks. Under a launcher, `ranks` is known only after
/// `init`.
void check_ranks(const BenchPlan& plan, int ranks);

}  // namespace colligo::cli
