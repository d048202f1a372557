// A program with an MPI of its own: `own_mpi multiple|funneled`. tests/hosts/test_fabrics.py builds it for each MPI,
// which also compares the plugin's declarations with that MPI's header.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>
#include <unistd.h>

#include <colligo/colligo.hpp>
#include <cstdio>
#include <cstdlib>

#include "../device/tables/alike.hpp"
#include "mpi/abis.hpp"

namespace colligo::test {

#ifdef OPEN_MPI
using Abi = plugin::OpenMpiAbi;
#else
using Abi = plugin::MpichAbi;
constexpr Abi abi;
static_assert(abi.world == MPI_COMM_WORLD && abi.self == MPI_COMM_SELF);
static_assert(abi.byte == MPI_BYTE && abi.errors_return == MPI_ERRORS_RETURN);
#endif

using Table = plugin::MpiFunctions<Abi>;
COLLIGO_MPI_FUNCTIONS(CHECK_FUNCTION)

static_assert(MPI_SUCCESS == 0 && MPI_THREAD_SINGLE == 0 && MPI_THREAD_FUNNELED == 1 && MPI_THREAD_SERIALIZED == 2);
static_assert(MPI_THREAD_MULTIPLE == plugin::mpi_thread_multiple && MPI_TAG_UB == Abi::tag_limit_key);
static_assert(MPI_ANY_SOURCE == Abi::any_source && MPI_ANY_TAG == Abi::any_tag);
static_assert(MPI_MAX_ERROR_STRING <= plugin::mpi_longest_text);
static_assert(MPI_MAX_LIBRARY_VERSION_STRING <= plugin::mpi_longest_text);
static_assert(offsetof(MPI_Status, MPI_SOURCE) == offsetof(Abi::Status, source));
static_assert(offsetof(MPI_Status, MPI_TAG) == offsetof(Abi::Status, tag));

}  // namespace colligo::test

namespace {

void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "untrue: %s\n", what);
  std::_Exit(1);
}

void sum_ranks(const colligo::Group& group) {
  std::vector<int> values(300'000, group.rank() + 1);
  group.all_reduce(values);
  expect(values == std::vector(300'000, group.size() * (group.size() + 1) / 2), "Colligo's sum is right");
}

std::optional<colligo::Group> join(colligo::Options options) {
  options.backend = colligo::Backend::mpi;
  try {
    const colligo::Group group = colligo::init(options);
    sum_ranks(group);
    std::puts("joined");
    return group;
  } catch (const colligo::InvalidArgument& error) {
    std::puts(error.what());
    return std::nullopt;
  }
}

}  // namespace

int main(int argc, char** argv) {
  int level = argc > 1 && std::string_view(argv[1]) == "funneled" ? MPI_THREAD_FUNNELED : MPI_THREAD_MULTIPLE;
  int rank = 0, size = 0, got = -1, flag = 0;
  MPI_Init_thread(nullptr, nullptr, level, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  MPI_Request wildcard{};
  MPI_Irecv(&got, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &wildcard);

  // First without rank 1, which meanwhile waits in a collective of the program's.
  if (rank != 1) join({.rank = rank == 0 ? 0 : rank - 1, .size = size - 1, .address = "node0", .port = 29400});
  MPI_Barrier(MPI_COMM_WORLD);
  const std::optional<colligo::Group> world = join({});  // Outlives MPI, as a local variable of `main` does.

  MPI_Test(&wildcard, &flag, MPI_STATUS_IGNORE);
  expect(flag == 0, "the wildcard has taken nothing");
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Send(&rank, 1, MPI_INT, (rank + 1) % size, 1, MPI_COMM_WORLD);
  if (world) sum_ranks(*world);
  MPI_Wait(&wildcard, MPI_STATUS_IGNORE);
  expect(got == (rank + size - 1) % size, "the program's message arrives");

  MPI_Errhandler handler{};
  MPI_Comm_get_errhandler(MPI_COMM_WORLD, &handler);
  expect(handler == MPI_ERRORS_ARE_FATAL, "the error handler is the program's");

  // MPICH 4.0 over TCP can hang here by itself, if one rank is through before another has stopped making calls.
  MPI_Barrier(MPI_COMM_WORLD);
  usleep(300'000);
  MPI_Finalize();
}
