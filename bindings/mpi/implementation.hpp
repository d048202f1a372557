// What libmpi.so.12 calls in the implementation, which it loads on a program's first call.
#pragma once

namespace colligo::mpi {

struct Implementation {
  /// The function of that name, or null if it is not supported. `parameters` is as in symbols.inc.
  void* (*find)(const char* name, const char* parameters);
  /// Raises the error for a function that is not supported, on `comm` unless that is MPI_COMM_NULL. Returns its code.
  int (*refuse)(const char* name, int comm);
};

}  // namespace colligo::mpi

extern "C" [[gnu::visibility("default")]] const colligo::mpi::Implementation colligo_mpi_implementation;
