// UCC's collectives for peer_bench.hpp, through UCC's own API. MPI only carries its addresses.
#include <ucc/api/ucc.h>

#include "peer_bench.hpp"

namespace {

/// Returns whether the operation is still under way.
bool check(ucc_status_t status) {
  if (status < UCC_OK) throw std::runtime_error(ucc_status_string(status));
  return status != UCC_OK;
}

ucc_oob_coll_t exchange_through_mpi(int rank, int ranks) {
  return {.allgather =
              [](void* mine, void* all, std::size_t bytes, void* /*info*/, void** request) {
                const auto count = static_cast<int>(bytes);
                MPI_Allgather(mine, count, MPI_BYTE, all, count, MPI_BYTE, MPI_COMM_WORLD);
                *request = all;  // Any value but null.
                return UCC_OK;
              },
          .req_test = [](void* /*request*/) { return UCC_OK; },
          .req_free = [](void* /*request*/) { return UCC_OK; },
          .coll_info = nullptr,
          .n_oob_eps = static_cast<std::uint32_t>(ranks),
          .oob_ep = static_cast<std::uint32_t>(rank)};
}

class Ucc {
 public:
  Ucc(int rank, int ranks) {
    const ucc_lib_params_t library{.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE, .thread_mode = UCC_THREAD_SINGLE};
    ucc_lib_config_h library_config = nullptr;
    check(ucc_lib_config_read(nullptr, nullptr, &library_config));
    check(ucc_init(&library, library_config, &library_));
    ucc_lib_config_release(library_config);

    const ucc_context_params_t context{.mask = UCC_CONTEXT_PARAM_FIELD_OOB, .oob = exchange_through_mpi(rank, ranks)};
    ucc_context_config_h context_config = nullptr;
    check(ucc_context_config_read(library_, nullptr, &context_config));
    check(ucc_context_create(library_, &context, context_config, &context_));
    ucc_context_config_release(context_config);

    // The mask leaves `ep_map` unused. It is set only because zero is not a value of its enum.
    const ucc_team_params_t team{
        .mask = UCC_TEAM_PARAM_FIELD_OOB, .oob = context.oob, .ep_map = {.type = UCC_EP_MAP_FULL}};
    check(ucc_team_create_post(&context_, 1, &team, &team_));
    while (check(ucc_team_create_test(team_))) ucc_context_progress(context_);
  }

  ~Ucc() {
    while (ucc_team_destroy(team_) == UCC_INPROGRESS) ucc_context_progress(context_);
    ucc_context_destroy(context_);
    ucc_finalize(library_);
  }

  void barrier() const { run({.coll_type = UCC_COLL_TYPE_BARRIER}); }

  void call(const peer::Cell& cell) const {
    using peer::Collective;
    const auto floats = [](float* data, int count) {
      return ucc_coll_buffer_info_t{data, static_cast<ucc_count_t>(count), UCC_DT_FLOAT32, UCC_MEMORY_TYPE_HOST};
    };
    const auto copy = [&](ucc_coll_type_t type, int inputs, int outputs) {
      run({.coll_type = type,
           .src = {floats(cell.input, inputs)},
           .dst = {floats(cell.output, outputs)},
           .op = UCC_OP_SUM});
    };
    switch (cell.collective) {
      case Collective::all_reduce:
        return run({.mask = UCC_COLL_ARGS_FIELD_FLAGS,
                    .coll_type = UCC_COLL_TYPE_ALLREDUCE,
                    .dst = {floats(cell.input, cell.count)},
                    .op = UCC_OP_SUM,
                    .flags = UCC_COLL_ARGS_FLAG_IN_PLACE});
      case Collective::reduce_scatter: return copy(UCC_COLL_TYPE_REDUCE_SCATTER, cell.count, cell.block);
      case Collective::all_gather: return copy(UCC_COLL_TYPE_ALLGATHER, cell.block, cell.count);
      case Collective::all_to_all: return copy(UCC_COLL_TYPE_ALLTOALL, cell.count, cell.count);
      case Collective::broadcast:
        return run({.coll_type = UCC_COLL_TYPE_BCAST, .src = {floats(cell.input, cell.count)}, .root = 0});
    }
  }

 private:
  void run(ucc_coll_args_t arguments) const {
    ucc_coll_req_h request = nullptr;
    check(ucc_collective_init(&arguments, &request, team_));
    check(ucc_collective_post(request));
    while (check(ucc_collective_test(request))) ucc_context_progress(context_);
    ucc_collective_finalize(request);
  }

  ucc_lib_h library_ = nullptr;
  ucc_context_h context_ = nullptr;
  ucc_team_h team_ = nullptr;
};

}  // namespace

int main(int argc, char** argv) try {
  MPI_Init(&argc, &argv);
  peer::run<Ucc>(argc, argv);
  MPI_Finalize();
} catch (const std::exception& error) {
  std::fprintf(stderr, "UCC cannot start: %s\n", error.what());
  return 1;
}
