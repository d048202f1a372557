// Times an MPI's collectives as `colligo bench` times Colligo's, and prints the same JSON. compare.py builds it.
//
// usage: mpi_bench OP BYTES [OP BYTES]...
#include <mpi.h>

#include <bit>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

#include "bench_method.hpp"

namespace {

enum class Collective { all_reduce, reduce_scatter, all_gather, all_to_all, broadcast };

struct Subject {
  Collective collective;
  void* input;
  void* output;
  int count;  // Of the whole vector.
  int block;
  int rank;

  void rewrite(int index) const {
    const std::uint64_t bits = std::bit_cast<std::uint32_t>(static_cast<float>(index + rank));
    colligo::cli::fill_words(input, count * sizeof(float), bits << 32 | bits);
  }

  static void barrier() { MPI_Barrier(MPI_COMM_WORLD); }

  int call() const {
    switch (collective) {
      case Collective::all_reduce: return MPI_Allreduce(MPI_IN_PLACE, input, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      case Collective::reduce_scatter:
        return MPI_Reduce_scatter_block(input, output, block, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      case Collective::all_gather:
        return MPI_Allgather(input, block, MPI_FLOAT, output, block, MPI_FLOAT, MPI_COMM_WORLD);
      case Collective::all_to_all:
        return MPI_Alltoall(input, block, MPI_FLOAT, output, block, MPI_FLOAT, MPI_COMM_WORLD);
      default: return MPI_Bcast(input, count, MPI_FLOAT, 0, MPI_COMM_WORLD);
    }
  }

  static double slowest(double value) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return value;
  }
};

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);

  const std::map<std::string, Collective> collectives{{"all_reduce", Collective::all_reduce},
                                                      {"reduce_scatter", Collective::reduce_scatter},
                                                      {"all_gather", Collective::all_gather},
                                                      {"all_to_all", Collective::all_to_all},
                                                      {"broadcast", Collective::broadcast}};
  constexpr std::size_t page = 4096;
  std::size_t capacity = 0;
  for (int i = 2; i < argc; i += 2) capacity = std::max(capacity, (std::stoul(argv[i]) / page + 1) * page);
  void* const input = std::aligned_alloc(page, capacity);
  void* const output = std::aligned_alloc(page, capacity);

  std::string results;
  for (int i = 2; i < argc; i += 2) {
    const std::string op = argv[i - 1];
    const auto count = static_cast<int>(std::stoul(argv[i]) / sizeof(float));
    const Subject subject{collectives.at(op), input, output, count, count / ranks, rank};
    const double microseconds = colligo::cli::measure_microseconds(subject);
    if (!results.empty()) results += ", ";
    results += R"({"op": ")" + op + R"(", "bytes": )" + argv[i] + R"(, "us": )" + std::to_string(microseconds) + "}";
  }
  if (rank == 0) std::printf("{\"version\": 1, \"results\": [%s]}\n", results.c_str());

  std::free(input);
  std::free(output);
  MPI_Finalize();
}
