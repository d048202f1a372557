// An MPI's collectives and messages for peer_bench.hpp. With no arguments it only starts, passes a barrier and ends.
#include <span>

#include "peer_bench.hpp"

namespace {

class Mpi {
 public:
  using Request = MPI_Request;

  Mpi(int rank, int ranks) : rank_(rank), ranks_(ranks) {}

  int rank() const { return rank_; }
  int size() const { return ranks_; }
  static double slowest(double value) { return peer::slowest(value); }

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

  static void send(std::span<const float> data, int peer) {
    MPI_Send(data.data(), static_cast<int>(data.size()), MPI_FLOAT, peer, 0, MPI_COMM_WORLD);
  }

  static void recv(std::span<float> data, int peer) {
    MPI_Recv(data.data(), static_cast<int>(data.size()), MPI_FLOAT, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }

  static Request send_async(std::span<const float> data, int peer) {
    Request request{};
    MPI_Isend(data.data(), static_cast<int>(data.size()), MPI_FLOAT, peer, 0, MPI_COMM_WORLD, &request);
    return request;
  }

  static Request recv_async(std::span<float> data, int peer) {
    Request request{};
    MPI_Irecv(data.data(), static_cast<int>(data.size()), MPI_FLOAT, peer, 0, MPI_COMM_WORLD, &request);
    return request;
  }

  static Request max_async(std::span<float> data) {
    Request request{};
    MPI_Iallreduce(MPI_IN_PLACE, data.data(), static_cast<int>(data.size()), MPI_FLOAT, MPI_MAX, MPI_COMM_WORLD,
                   &request);
    return request;
  }

  static void wait(Request& request) { MPI_Wait(&request, MPI_STATUS_IGNORE); }

 private:
  int rank_;
  int ranks_;
};

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  peer::run<Mpi>(argc, argv);
  MPI_Finalize();
}
