// A program with an MPI of its own: `own_mpi multiple|funneled|late`. tests/hosts/test_fabrics.py builds it for each
// MPI, which also compares the plugin's declarations with that MPI's header.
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
    colligo::Group group = colligo::init(options);
    sum_ranks(group);
    std::puts("joined");
    return group;
  } catch (const colligo::Error& error) {  // The refusal, or a quicker rank's report of it.
    std::puts(error.what());
    return std::nullopt;
  }
}

/// Makes this rank fall behind inside MPI_Finalize, after Colligo's part of it, as a busy machine would.
void dawdle_when_finalising() {
  const auto dawdle = [](MPI_Comm, int, void*, void*) { return usleep(500'000); };
  int key = 0;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, dawdle, &key, nullptr);
  MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
}

/// Where Colligo has refused this MPI, it cannot see it safely through MPI_Finalize: see
/// plugins/mpi/finalize_barrier.hpp.
void part_by_hand(int rank, int size) {
  MPI_Barrier(MPI_COMM_WORLD);  // Now no wildcard is left.
  for (int step = 1; step < size; ++step) {
    MPI_Sendrecv(nullptr, 0, MPI_BYTE, (rank + step) % size, 2, nullptr, 0, MPI_BYTE, (rank + size - step) % size, 2,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }
  colligo::init({.rank = rank, .size = size, .address = "node0", .port = 29401, .backend = colligo::Backend::tcp});
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view mode = argc > 1 ? argv[1] : "";
  int level = mode == "funneled" ? MPI_THREAD_FUNNELED : MPI_THREAD_MULTIPLE;
  int rank = 0, size = 0, got = -1, flag = 0;
  MPI_Init_thread(nullptr, nullptr, level, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (mode == "late") {
    if (rank == size - 1) dawdle_when_finalising();
    sum_ranks(colligo::init({.backend = colligo::Backend::tcp}));
    return MPI_Finalize();
  }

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
  if (!world) part_by_hand(rank, size);
  MPI_Finalize();
}
