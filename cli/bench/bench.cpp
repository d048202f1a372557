#include "bench/bench.hpp"

#include <fmt/format.h>

#include <colligo/group.hpp>
#include <cstdio>
#include <filesystem>

#include "bench/method.hpp"
#include "bench/plan.hpp"
#include "bench/workload.hpp"
#include "run/job.hpp"

namespace colligo::cli {
namespace {

int start_ranks(const BenchOptions& options, int ranks) {
  Job job{.ranks = ranks,
          .command = {std::filesystem::read_symlink("/proc/self/exe"), "bench",
                      fmt::format("--op={}", fmt::join(options.ops, ",")),
                      fmt::format("--sizes={}", fmt::join(options.sizes, ",")), "--dtype=" + options.dtype}};
  if (options.json) job.command.emplace_back("--json");
  if (options.shared) job.command.emplace_back("--shared");
  if (options.placement_invariant) job.command.emplace_back("--placement-invariant");
  return run_job(job);
}

std::string size_text(std::size_t bytes) {
  for (const auto& [shift, unit] : {std::pair{30, "GiB"}, {20, "MiB"}, {10, "KiB"}}) {
    if (bytes > 0 && bytes % (std::size_t{1} << shift) == 0) return fmt::format("{} {}", bytes >> shift, unit);
  }
  return fmt::format("{} B", bytes);
}

void print_row(std::string_view op, std::string_view size, std::string_view time, std::string_view bandwidth) {
  fmt::print("{:<14} {:>10} {:>14} {:>18}\n", op, size, time, bandwidth);
  std::fflush(stdout);
}

void run_rank(const BenchPlan& plan, const BenchOptions& options) {
  const Group world = init({.placement_invariant = options.placement_invariant});
  const bool json = options.json;
  const BenchMemory memory(plan, world);
  const bool table = world.rank() == 0 && !json;
  if (table) {
    fmt::print("{}{}, {}, results verified\n", name(plan.dtype), plan.shared ? " in shared buffers" : "",
               world.size() == 1 ? "1 rank (-n N starts more)" : fmt::format("{} ranks", world.size()));
    print_row("op", "size", "latency (us)", "bandwidth (GB/s)");
  }

  std::vector<std::string> results;
  unsigned seed = 0;
  for (const Cell& cell : plan.cells) {
    const Workload workload(world, cell, plan.dtype, memory);
    workload.verify(++seed);
    const double us = measure_microseconds(workload);
    workload.verify(++seed);
    world.barrier();  // A row appears only once every rank has found its result right.

    results.push_back(fmt::format(R"({{"op": "{}", "bytes": {}, "us": {:.4f}}})", name(cell.kind), cell.bytes, us));
    if (table) {
      print_row(name(cell.kind), size_text(cell.bytes), fmt::format("{:.2f}", us),
                cell.bytes == 0 ? "-" : fmt::format("{:.2f}", static_cast<double>(cell.bytes) / us / 1e3));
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
