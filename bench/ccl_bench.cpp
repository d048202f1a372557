// oneCCL's collectives on host memory, for peer_bench.hpp.
#include <oneapi/ccl.hpp>

#include "peer_bench.hpp"

namespace {

ccl::communicator connect(int rank, int ranks) {
  ccl::shared_ptr_class<ccl::kvs> store = rank == 0 ? ccl::create_main_kvs() : nullptr;
  ccl::kvs::address_type address = store ? store->get_address() : ccl::kvs::address_type{};
  MPI_Bcast(address.data(), static_cast<int>(address.size()), MPI_BYTE, 0, MPI_COMM_WORLD);
  return ccl::create_communicator(ranks, rank, store ? store : ccl::create_kvs(address));
}

class Ccl {
 public:
  Ccl(int rank, int ranks) : world_(connect(rank, ranks)) {}

  void barrier() const { ccl::barrier(world_).wait(); }

  void call(const peer::Cell& cell) const {
    using peer::Collective;
    constexpr ccl::reduction sum = ccl::reduction::sum;
    const auto [collective, input, output, count, block] = cell;
    switch (collective) {
      case Collective::all_reduce: return ccl::allreduce(input, input, count, sum, world_).wait();
      case Collective::reduce_scatter: return ccl::reduce_scatter(input, output, block, sum, world_).wait();
      case Collective::all_gather: return ccl::allgather(input, output, block, world_).wait();
      case Collective::all_to_all: return ccl::alltoall(input, output, block, world_).wait();
      case Collective::broadcast: return ccl::broadcast(input, count, 0, world_).wait();
    }
  }

 private:
  ccl::communicator world_;
};

}  // namespace

int main(int argc, char** argv) {
  ccl::init();
  MPI_Init(&argc, &argv);
  std::atexit([] { MPI_Finalize(); });  // After oneCCL's own objects have gone.
  peer::run<Ccl>(argc, argv);
}
