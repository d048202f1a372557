// An MPI's collectives for peer_bench.hpp. With no arguments it only starts, passes a barrier and ends.
#include "peer_bench.hpp"

namespace {

struct Mpi {
  Mpi(int /*rank*/, int /*ranks*/) {}

  static void barrier() { MPI_Barrier(MPI_COMM_WORLD); }

  static int call(const peer::Cell& cell) {
    using peer::Collective;
    const auto [collective, input, output, count, block] = cell;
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
};

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  peer::run<Mpi>(argc, argv);
  MPI_Finalize();
}
