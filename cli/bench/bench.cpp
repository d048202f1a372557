#include "bench/bench.hpp"

#include <fmt/format.h>

#include <colligo/error.hpp>
#include <colligo/group.hpp>
#include <cstdio>
#include <filesystem>
#include <variant>

#include "bench/loop.hpp"
#include "bench/loop_library.hpp"
#include "bench/method.hpp"
#include "bench/plan.hpp"
#include "bench/workload.hpp"
#include "run/job.hpp"

namespace colligo::cli {
namespace {

int start_ranks(const BenchOptions& options, int ranks) {
  std::vector<std::string> command{
      std::filesystem::read_symlink("/proc/self/exe"), "bench", fmt::format("--op={}", fmt::join(options.ops, ",")),
      fmt::format("--sizes={}", fmt::join(options.sizes, ",")), "--dtype=" + options.dtype};
  if (options.json) command.emplace_back("--json");
  if (options.shared) command.emplace_back("--shared");
  if (options.placement_invariant) command.emplace_back("--placement-invariant");
  return run_job({.ranks = ranks, .programs = {{command}}});
}

std::string size_text(std::size_t bytes) {
  for (const auto& [shift, unit] : {std::pair{30, "GiB"}, {20, "MiB"}, {10, "KiB"}}) {
    if (bytes > 0 && bytes % (std::size_t{1} << shift) == 0) return fmt::format("{} {}", bytes >> shift, unit);
  }
  return fmt::format("{} B", bytes);
}

void print_row(std::string_view op, std::string_view size, std::string_view time, std::string_view bandwidth) {
  // Shared by both columns, so that a long name does not move the others.
  constexpr std::size_t op_and_size_width = 24;
  fmt::print("{} {:>{}} {:>14} {:>18}\n", op, size, op_and_size_width - op.size(), time, bandwidth);
  std::fflush(stdout);
}

struct BenchRow {
  std::string_view op;
  std::size_t bytes;
  double microseconds;
};

/// Checks and times cells. A cell is one operation at one size. Each call returns only once every rank has verified its
/// result.
struct CellRunner {
  BenchRow operator()(const Cell& cell) {
    const Workload workload(world, cell, dtype, memory);
    workload.verify(++seed);
    const double microseconds = measure_microseconds(workload);
    workload.verify(++seed);
    world.barrier();
    return {name(cell.kind), cell.bytes, microseconds};
  }

  BenchRow operator()(const LoopCell& cell) const {
    const LoopLibrary library{world};
    const std::optional<double> microseconds = Loop(library, cell, memory.pool.get()).measure_microseconds();
    if (!microseconds) throw Error(fmt::format("{} of {} bytes gave a wrong result", name(cell.op), cell.bytes));
    return {name(cell.op), cell.bytes, *microseconds};
  }

  Group world;
  Dtype dtype;
  BenchMemory memory;
  unsigned seed = 0;
};

void run_rank(const BenchPlan& plan, const BenchOptions& options) {
  const Group world = init({.placement_invariant = options.placement_invariant});
  const bool json = options.json;
  check_ranks(plan, world.size());
  CellRunner runner{world, plan.dtype, BenchMemory(plan, world)};
  const bool table = world.rank() == 0 && !json;
  if (table) {
    fmt::print("{}{}, {}, results verified\n", name(plan.dtype), plan.shared ? " in shared buffers" : "",
               world.size() == 1 ? "1 rank (-n N starts more)" : fmt::format("{} ranks", world.size()));
    print_row("op", "size", "latency (us)", "bandwidth (GB/s)");
  }

  std::vector<std::string> results;
  for (const auto& cell : plan.cells) {
    const auto [op, bytes, us] = std::visit(runner, cell);
    results.push_back(fmt::format(R"({{"op": "{}", "bytes": {}, "us": {:.4f}}})", op, bytes, us));
    if (table) {
      print_row(op, size_text(bytes), fmt::format("{:.2f}", us),
                bytes == 0 ? "-" : fmt::format("{:.2f}", static_cast<double>(bytes) / us / 1e3));
    }
  }
  if (world.rank() == 0 && json) fmt::print("{{\"version\": 1, \"results\": [{}]}}\n", fmt::join(results, ", "));
}

}  // namespace

int bench(const BenchOptions& options) {
  const BenchPlan plan = plan_bench(options);
  if (options.ranks) return start_ranks(options, *options.ranks);
  run_rank(plan, options);
  return 0;
}

}  // namespace colligo::cli
