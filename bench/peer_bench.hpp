// Checks and times another library's calls as `colligo bench` does Colligo's, and prints the same JSON.
// An MPI starts the ranks. A cell that the library refuses or gets wrong has the time null.
//
// usage: PROGRAM [OP BYTES]...
// With SINGLE_CALLS=N in the environment, a collective's time is the median of N calls, as in wire_torch.py.
#pragma once

#include <mpi.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "bench/loop.hpp"
#include "bench/method.hpp"

namespace peer {

enum class Collective { all_reduce, reduce_scatter, all_gather, all_to_all, broadcast };

/// Reductions are sums and the root is rank 0. all_reduce and broadcast work in place, on `input`.
struct Cell {
  Collective collective;
  float* input;
  float* output;
  int count;  ///< Of the whole vector.
  int block;
};

/// The maximum of `value` over the ranks.
inline double slowest(double value) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return value;
}

/// `Library` has `barrier()`, and `call(cell)`, which throws if it refuses the cell.
template <class Library>
struct Subject {
  Library& library;
  Cell cell;
  int rank;
  int ranks;

  void rewrite(int index) const {
    const std::uint64_t bits = std::bit_cast<std::uint32_t>(static_cast<float>(index + rank));
    colligo::cli::fill_words(cell.input, cell.count * sizeof(float), bits << 32 | bits);
  }

  void barrier() const { library.barrier(); }
  void call() const { library.call(cell); }

  double slowest(double value) const {
    barrier();  // A peer may need this rank to stay in the library until its own call is over.
    return peer::slowest(value);
  }

  static float value(int source, int at) { return static_cast<float>((source + 1) * (at % 4099 + 1)); }
  float sum(int at) const { return value(ranks * (ranks + 1) / 2 - 1, at); }

  bool is_right(int at) const {
    const int source = at / cell.block;
    const int place = at % cell.block;
    switch (cell.collective) {
      case Collective::all_reduce: return cell.input[at] == sum(at);
      case Collective::reduce_scatter: return cell.output[place] == sum(rank * cell.block + place);
      case Collective::all_gather: return cell.output[at] == value(source, place);
      case Collective::all_to_all: return cell.output[at] == value(source, rank * cell.block + place);
      default: return cell.input[at] == value(0, at);
    }
  }

  void verify() const {
    for (int at = 0; at < cell.count; ++at) cell.input[at] = value(rank, at);
    std::fill_n(cell.output, cell.count, 0);
    call();
    bool right = true;
    for (int at = 0; at < cell.block * ranks; ++at) right &= is_right(at);
    if (slowest(right ? 0 : 1) > 0) throw std::runtime_error("the result is wrong");
  }
};

/// The median microseconds of `calls` calls. Each starts after a barrier, and lasts as long as on its slowest rank.
template <class Library>
double measure_single_calls(const Subject<Library>& subject, int calls) {
  std::vector<double> times(calls);
  for (double& time : times) {
    subject.barrier();
    const double start = MPI_Wtime();
    subject.call();
    time = subject.slowest((MPI_Wtime() - start) * 1e6);
  }
  std::ranges::sort(times);
  return (times[(calls - 1) / 2] + times[calls / 2]) / 2;
}

/// The microseconds of a cell of bench/loop.hpp. Throws if `Library` lacks its calls or gets it wrong.
template <class Library>
double measure_loop(Library& library, colligo::cli::LoopCell cell, void* pool) {
  if constexpr (requires { typename Library::Request; }) {
    if (cell.needs_pairs() && library.size() % 2 != 0) throw std::runtime_error("it needs an even number of ranks");
    if (const auto microseconds = colligo::cli::Loop(library, cell, pool).measure_microseconds()) return *microseconds;
    throw std::runtime_error("the result is wrong");
  } else {
    throw std::runtime_error("this program times only blocking collectives");
  }
}

/// The whole program, between MPI's start and its end. `Library` is made from the rank and the number of ranks.
template <class Library>
void run(int argc, char** argv) {
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  Library library(rank, ranks);
  library.barrier();

  const std::map<std::string, Collective> collectives{{"all_reduce", Collective::all_reduce},
                                                      {"reduce_scatter", Collective::reduce_scatter},
                                                      {"all_gather", Collective::all_gather},
                                                      {"all_to_all", Collective::all_to_all},
                                                      {"broadcast", Collective::broadcast}};
  constexpr std::size_t page = 4096;
  std::size_t capacity = 0;
  for (int i = 2; i < argc; i += 2) {
    std::size_t bytes = std::stoul(argv[i]);
    if (const auto op = colligo::cli::find_loop_op(argv[i - 1]))
      bytes = colligo::cli::LoopCell{*op, bytes}.pool_bytes();
    capacity = std::max(capacity, (bytes / page + 1) * page);
  }
  auto* const input = static_cast<float*>(std::aligned_alloc(page, capacity));
  auto* const output = static_cast<float*>(std::aligned_alloc(page, capacity));

  const char* const single_calls = secure_getenv("SINGLE_CALLS");
  std::string results;
  for (int i = 2; i < argc; i += 2) {
    const std::string op = argv[i - 1];
    const std::size_t bytes = std::stoul(argv[i]);
    std::string time = "null";
    try {
      if (const auto loop_op = colligo::cli::find_loop_op(op)) {
        time = std::to_string(measure_loop(library, {*loop_op, bytes}, input));
      } else {
        const auto count = static_cast<int>(bytes / sizeof(float));
        const Subject<Library> subject{library, {collectives.at(op), input, output, count, count / ranks}, rank, ranks};
        subject.verify();
        time = std::to_string(single_calls != nullptr ? measure_single_calls(subject, std::stoi(single_calls))
                                                      : colligo::cli::measure_microseconds(subject));
      }
    } catch (const std::exception& error) {
      std::fprintf(stderr, "%s of %s bytes: %s\n", op.c_str(), argv[i], error.what());
    }
    if (!results.empty()) results += ", ";
    results += R"({"op": ")" + op + R"(", "bytes": )" + argv[i];
    results += R"(, "us": )" + time + "}";
  }
  if (rank == 0) std::printf("{\"version\": 1, \"results\": [%s]}\n", results.c_str());

  std::free(input);
  std::free(output);
}

}  // namespace peer
