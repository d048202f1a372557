#include "bench/workload.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <cstdlib>
#include <cstring>

#include "bench/loop_library.hpp"
#include "bench/method.hpp"

namespace colligo::cli {
namespace {

constexpr int root = 0;

BenchMemory::Block allocate(const Group& group, bool shared, std::size_t bytes) {
  constexpr std::size_t page = 4096;
  const std::size_t rounded = (bytes / page + 1) * page;
  if (shared) {
    const auto array = std::make_shared<Array<std::byte>>(group.allocate<std::byte>(rounded));
    return {array, array->data()};
  }
  BenchMemory::Block block(std::aligned_alloc(page, rounded), &std::free);
  if (!block) throw Error(fmt::format("cannot allocate a buffer of {} bytes", bytes));
  return block;
}

}  // namespace

BenchMemory::BenchMemory(const BenchPlan& plan, const Group& group)
    : input(allocate(group, plan.shared, plan.largest)),
      output(allocate(group, plan.shared, plan.largest + static_cast<std::size_t>(group.size()) * size_of(plan.dtype))),
      pool(plan.pool_bytes == 0 ? nullptr : allocate(group, plan.shared, plan.pool_bytes)) {}

Workload::Workload(Group group, Cell cell, Dtype dtype, const BenchMemory& memory)
    : group_(std::move(group)),
      cell_(cell),
      input_(memory.input.get(), cell.bytes / size_of(dtype), dtype),
      output_(memory.output.get(), input_.count, dtype),
      input_block_(input_.slice(0, count(group_.rank()))),
      output_block_(output_.slice(0, input_block_.count)) {
  const auto ranks = static_cast<std::size_t>(group_.size());
  if (cell.kind == Kind::all_to_all) output_.count = ranks * output_block_.count;
  input_blocks_ = input_;
  output_blocks_ = output_;
  if (input_.count % ranks != 0) {
    std::vector<std::size_t> counts(ranks);
    for (std::size_t rank = 0; rank < ranks; ++rank) counts[rank] = count(static_cast<int>(rank));
    input_blocks_ = ConstBlocks(input_, counts);
    if (cell.kind != Kind::all_to_all) output_blocks_ = Blocks(output_, counts);
  }
}

std::size_t Workload::start(int rank) const {
  const auto before = static_cast<std::size_t>(rank);
  const auto ranks = static_cast<std::size_t>(group_.size());
  return before * (input_.count / ranks) + std::min(before, input_.count % ranks);
}

void Workload::rewrite(int index) const {
  fill_words(input_.data, cell_.bytes, repeated(input_.dtype, static_cast<unsigned>(index + group_.rank())));
}

void Workload::call() const {
  switch (cell_.kind) {
    case Kind::barrier: return group_.barrier();
    case Kind::broadcast: return group_.broadcast(input_, root);
    case Kind::reduce: return group_.reduce(output_, input_, root);
    case Kind::all_reduce: return group_.all_reduce(input_);
    case Kind::gather: return group_.gather(output_blocks_, input_block_, root);
    case Kind::all_gather: return group_.all_gather(output_blocks_, input_block_);
    case Kind::scatter: return group_.scatter(output_block_, input_blocks_, root);
    case Kind::reduce_scatter: return group_.reduce_scatter(output_block_, input_blocks_);
    case Kind::all_to_all: return group_.all_to_all(output_blocks_, input_blocks_);
  }
}

double Workload::slowest(double value) const { return LoopLibrary{group_}.slowest(value); }

void Workload::verify(unsigned seed) const {
  const int rank = group_.rank();
  const int ranks = group_.size();
  const auto of = [&](int source) { return Pattern(input_.dtype, seed, source, source + 1); };
  const auto sum = [&] { return Pattern(input_.dtype, seed, 0, ranks); };

  of(rank).write(input_);
  std::memset(output_.data, 0xFF, output_.size_bytes());
  call();

  if ((cell_.kind == Kind::reduce || cell_.kind == Kind::gather) && rank != root) return;
  switch (cell_.kind) {
    case Kind::barrier: return;
    case Kind::broadcast: return expect(of(root), 0, input_, 0, input_.count);
    case Kind::reduce: return expect(sum(), 0, output_, 0, input_.count);
    case Kind::all_reduce: return expect(sum(), 0, input_, 0, input_.count);
    case Kind::scatter: return expect(of(root), start(rank), output_, 0, count(rank));
    case Kind::reduce_scatter: return expect(sum(), start(rank), output_, 0, count(rank));
    case Kind::gather:
    case Kind::all_gather:
      for (int source = 0; source < ranks; ++source) expect(of(source), 0, output_, start(source), count(source));
      return;
    case Kind::all_to_all:
      for (int source = 0; source < ranks; ++source) {
        expect(of(source), start(rank), output_, static_cast<std::size_t>(source) * count(rank), count(rank));
      }
      return;
  }
}

void Workload::expect(const Pattern& pattern, std::size_t pattern_first, Buffer result, std::size_t first,
                      std::size_t elements) const {
  if (const auto wrong = pattern.find_difference(result.slice(first, elements), pattern_first)) {
    throw Error(fmt::format("{} of {} bytes of {} gave a wrong result on rank {}, first at element {}",
                            name(cell_.kind), cell_.bytes, name(result.dtype), group_.rank(), first + *wrong));
  }
}

}  // namespace colligo::cli
