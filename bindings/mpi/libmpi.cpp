// libmpi.so.12: every symbol of MPICH's library, each of which passes its arguments on to the implementation.
//
// `colligo mpiexec` preloads this into whatever a rank starts, shells included. So it needs only the C library and has
// no constructor. The implementation, with Colligo and the C++ library, is loaded by the first call.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <ctime>

#include "abi.hpp"
#include "implementation.hpp"

#define COLLIGO_EXPORT extern "C" [[gnu::visibility("default")]]

namespace colligo::mpi {
namespace {

/// Any argument or result. Each is an integer or a pointer, and so takes one register or one word of the stack.
using Word = std::intptr_t;

/// The function's address in the implementation, once it is known. Stored with release, and loaded with acquire.
using Slot = std::atomic<void*>;

const Implementation& load_implementation() {
  void* const library = dlopen("$ORIGIN/" COLLIGO_MPI_IMPLEMENTATION, RTLD_NOW | RTLD_LOCAL);
  void* const found = library != nullptr ? dlsym(library, "colligo_mpi_implementation") : nullptr;
  if (found != nullptr) return *static_cast<const Implementation*>(found);
  std::fprintf(stderr, "colligo: cannot load the MPI library: %s\n", dlerror());
  _exit(1);
}

template <class... Words>
[[gnu::noinline]] Word call_first(Words... arguments, Slot& slot, const char* name, const char* parameters) {
  const Implementation& implementation = load_implementation();
  if (void* const function = implementation.find(name, parameters)) {
    slot.store(function, std::memory_order_release);
    return reinterpret_cast<Word (*)(Words...)>(function)(arguments...);
  }
  const Word all[] = {arguments..., MPI_COMM_NULL};
  return implementation.refuse(name, static_cast<int>(all[std::strcspn(parameters, "c")]));
}

template <class... Words>
[[gnu::always_inline]] inline Word call(Slot& slot, const char* name, const char* parameters, Words... arguments) {
  void* const function = slot.load(std::memory_order_acquire);
  if (function == nullptr) [[unlikely]] {
    return call_first<Words...>(arguments..., slot, name, parameters);
  }
  return reinterpret_cast<Word (*)(Words...)>(function)(arguments...);
}

double seconds_from(int (*read)(clockid_t, timespec*)) {
  timespec time{};
  read(CLOCK_MONOTONIC, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses)
// WORDS_n(T) is "T a1, ..., T an".
#define WORDS_0(T)
#define WORDS_1(T) T a1
#define WORDS_2(T) WORDS_1(T), T a2
#define WORDS_3(T) WORDS_2(T), T a3
#define WORDS_4(T) WORDS_3(T), T a4
#define WORDS_5(T) WORDS_4(T), T a5
#define WORDS_6(T) WORDS_5(T), T a6
#define WORDS_7(T) WORDS_6(T), T a7
#define WORDS_8(T) WORDS_7(T), T a8
#define WORDS_9(T) WORDS_8(T), T a9
#define WORDS_10(T) WORDS_9(T), T a10
#define WORDS_11(T) WORDS_10(T), T a11
#define WORDS_12(T) WORDS_11(T), T a12
#define WORDS_13(T) WORDS_12(T), T a13
#define AFTER_COMMA(...) __VA_OPT__(, ) __VA_ARGS__

#define FORWARD(symbol, name, count, parameters)                       \
  COLLIGO_EXPORT Word symbol(WORDS_##count(Word)) {                    \
    static Slot slot;                                                  \
    return call(slot, #name, parameters AFTER_COMMA(WORDS_##count())); \
  }
// As in MPICH, the PMPI_ name is the function, and the MPI_ name a weak alias that a profiler may replace.
#define PUBLIC(name, count, parameters)     \
  FORWARD(P##name, name, count, parameters) \
  COLLIGO_EXPORT [[gnu::weak, gnu::alias("P" #name)]] Word name(WORDS_##count(Word));
#define INTERNAL(name, count, parameters) FORWARD(name, name, count, parameters)
// NOLINTEND(bugprone-macro-parentheses)

#include "symbols.inc"

COLLIGO_EXPORT double PMPI_Wtime() { return seconds_from(clock_gettime); }
COLLIGO_EXPORT double PMPI_Wtick() { return seconds_from(clock_getres); }
COLLIGO_EXPORT [[gnu::weak, gnu::alias("PMPI_Wtime")]] double MPI_Wtime();
COLLIGO_EXPORT [[gnu::weak, gnu::alias("PMPI_Wtick")]] double MPI_Wtick();

#pragma GCC visibility push(default)
extern "C" {
/// Tells this library from other MPIs, for Colligo's own `mpi` transport.
char colligo_mpi_library;

// Programs declare these two as `int* const`.
Word MPI_UNWEIGHTED = unweighted_address;
Word MPI_WEIGHTS_EMPTY = weights_empty_address;
void* MPI_T_PVAR_ALL_HANDLES;

// MPICH's Fortran library sets or reads the rest.
int* MPI_F_STATUS_IGNORE;
int* MPI_F_STATUSES_IGNORE;
MPI_Status MPIR_F08_MPI_STATUS_IGNORE_OBJ;
MPI_Status MPIR_F08_MPI_STATUSES_IGNORE_OBJ;
MPI_Status* MPI_F08_STATUS_IGNORE = &MPIR_F08_MPI_STATUS_IGNORE_OBJ;
MPI_Status* MPI_F08_STATUSES_IGNORE = &MPIR_F08_MPI_STATUSES_IGNORE_OBJ;
int MPIR_fortran_true = 1;
int MPIR_fortran_false = 0;
}
#pragma GCC visibility pop

}  // namespace colligo::mpi
