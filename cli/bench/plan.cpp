#include "bench/plan.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <colligo/error.hpp>

namespace colligo::cli {
namespace {

template <class Enum>
Enum parse_name(std::string_view flag, std::string_view text, Enum last, std::string_view other_choices = {}) {
  std::vector<std::string_view> names;
  for (int value = 0; value <= static_cast<int>(last); ++value) {
    names.push_back(name(static_cast<Enum>(value)));
    if (names.back() == text) return static_cast<Enum>(value);
  }
  throw InvalidArgument(
      fmt::format("{}: \"{}\" is not one of {}{}", flag, text, fmt::join(names, ", "), other_choices));
}

/// The collective that `op` names, or all of them.
std::vector<Kind> parse_collectives(const std::string& op) {
  constexpr Kind last = Kind::all_to_all;
  if (op != "all") return {parse_name("--op", op, last, fmt::format(", all, {}", fmt::join(loop_op_names, ", ")))};
  std::vector<Kind> kinds;
  for (int kind = 0; kind <= static_cast<int>(last); ++kind) kinds.push_back(static_cast<Kind>(kind));
  return kinds;
}

std::size_t host_memory_bytes() { return static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)); }

/// The power of two that a unit such as "K", "kb" or "KiB" stands for.
std::optional<int> parse_unit(std::string unit) {
  std::ranges::transform(unit, unit.begin(), [](unsigned char letter) { return std::toupper(letter); });
  if (unit.empty() || unit == "B") return 0;
  const std::size_t prefix = std::string_view("KMG").find(unit[0]);
  const std::string rest = unit.substr(1);
  if (prefix == std::string::npos || !(rest.empty() || rest == "B" || rest == "IB")) return std::nullopt;
  return 10 * (static_cast<int>(prefix) + 1);
}

std::size_t parse_size(const std::string& text, Dtype dtype, int ranks) {
  std::size_t number = 0;
  const auto [unit, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const std::optional<int> shift = parse_unit(unit);
  if (error == std::errc::invalid_argument || !shift) {
    throw InvalidArgument(fmt::format("--sizes: \"{}\" is not a number of bytes such as 32, 16K, 4M or 1G", text));
  }
  const std::size_t memory = host_memory_bytes();
  if (error != std::errc() || number > (memory / 2 / static_cast<std::size_t>(ranks)) >> *shift) {
    throw InvalidArgument(
        fmt::format("--sizes: two buffers of {} for each rank do not fit in this host's {} MiB", text, memory >> 20));
  }
  const std::size_t bytes = number << *shift;
  if (bytes % size_of(dtype) != 0) {
    throw InvalidArgument(
        fmt::format("--sizes: {} is not a whole number of {} elements of {} bytes", text, name(dtype), size_of(dtype)));
  }
  return bytes;
}

void add_collective(BenchPlan& plan, Kind kind, const std::vector<std::size_t>& sizes) {
  if (reduces(kind) && plan.dtype == Dtype::bytes) {
    throw InvalidArgument(fmt::format("--dtype: bytes has no sum, which {} needs", name(kind)));
  }
  for (const std::size_t bytes : kind == Kind::barrier ? std::vector<std::size_t>{0} : sizes) {
    plan.cells.emplace_back(Cell{kind, bytes});
    plan.largest = std::max(plan.largest, bytes);
  }
}

void add_loop(BenchPlan& plan, LoopOp op, const std::vector<std::size_t>& sizes, int ranks) {
  if (plan.dtype != Dtype::float32) {
    throw InvalidArgument(fmt::format("--dtype: {} takes only float32, not {}", name(op), name(plan.dtype)));
  }
  for (const std::size_t bytes : sizes) {
    if (bytes == 0) throw InvalidArgument(fmt::format("--sizes: {} needs at least one element to check", name(op)));
    const LoopCell cell{op, bytes};
    if (cell.pool_bytes() > host_memory_bytes() / static_cast<std::size_t>(ranks)) {
      throw InvalidArgument(
          fmt::format("--sizes: the {} MiB that {} needs for each rank do not fit in this host's {} MiB",
                      cell.pool_bytes() >> 20, name(op), host_memory_bytes() >> 20));
    }
    plan.cells.emplace_back(cell);
    plan.pool_bytes = std::max(plan.pool_bytes, cell.pool_bytes());
  }
}

}  // namespace

BenchPlan plan_bench(const BenchOptions& options) {
  BenchPlan plan{parse_name("--dtype", options.dtype, Dtype::complex128), {}, 0, options.shared};
  std::vector<std::size_t> sizes;
  sizes.reserve(options.sizes.size());
  for (const std::string& size : options.sizes) {
    sizes.push_back(parse_size(size, plan.dtype, options.ranks.value_or(1)));
  }
  for (const std::string& op : options.ops) {
    if (const std::optional<LoopOp> loop_op = find_loop_op(op)) {
      add_loop(plan, *loop_op, sizes, options.ranks.value_or(1));
    } else {
      for (const Kind kind : parse_collectives(op)) add_collective(plan, kind, sizes);
    }
  }
  if (options.ranks) check_ranks(plan, *options.ranks);
  return plan;
}

void check_ranks(const BenchPlan& plan, int ranks) {
  if (ranks % 2 == 0) return;
  for (const auto& cell : plan.cells) {
    if (const auto* const loop = std::get_if<LoopCell>(&cell); loop != nullptr && loop->needs_pairs()) {
      throw InvalidArgument(fmt::format("--op: {} runs in pairs, so it needs an even number of ranks, not {}; try -n 2",
                                        name(loop->op), ranks));
    }
  }
}

}  // namespace colligo::cli
