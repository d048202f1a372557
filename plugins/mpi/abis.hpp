// The two binary interfaces that MPI libraries have, so that no mpi.h is needed to build. tests/transport compares
// these declarations with the real headers.
#pragma once

#include <cstddef>

#include "plugin.hpp"

namespace colligo::plugin {

inline constexpr int mpi_thread_multiple = 3;
inline constexpr std::size_t mpi_longest_text = 8192;

/// Also that of Intel MPI, Cray MPICH and MVAPICH.
struct MpichAbi {
  using Handle = int;

  struct Status {
    int count_low, count_high, source, tag, error;
  };

  static constexpr int any_source = -2;
  static constexpr int any_tag = -1;
  static constexpr int tag_limit_key = 0x64400001;

  Handle world = 0x44000000;
  Handle self = 0x44000001;
  Handle byte = 0x4c00010d;
  Handle errors_return = 0x54000001;
};

struct OpenMpiAbi {
  using Handle = void*;

  struct Status {
    int source, tag, error, cancelled;
    std::size_t count;
  };

  static constexpr int any_source = -1;
  static constexpr int any_tag = -1;
  static constexpr int tag_limit_key = 0;

  explicit OpenMpiAbi(const Library& library)
      : world(object(library, "ompi_mpi_comm_world")),
        self(object(library, "ompi_mpi_comm_self")),
        byte(object(library, "ompi_mpi_byte")),
        errors_return(object(library, "ompi_mpi_errors_return")) {}

  Handle world, self, byte, errors_return;

 private:
  /// Looks in the global scope first. A program that refers to one of these objects gets its own copy by a copy
  /// relocation, and the library then uses that copy.
  static Handle object(const Library& library, const char* name) {
    void* copy = dlsym(RTLD_DEFAULT, name);
    return copy != nullptr ? copy : library.find(name);
  }
};

#define COLLIGO_MPI_FUNCTIONS(X)                                                     \
  X(initialized, MPI_Initialized, int(int*))                                         \
  X(finalized, MPI_Finalized, int(int*))                                             \
  X(init_thread, MPI_Init_thread, int(int*, char***, int, int*))                     \
  X(query_thread, MPI_Query_thread, int(int*))                                       \
  X(finalize, MPI_Finalize, int())                                                   \
  X(error_string, MPI_Error_string, int(int, char*, int*))                           \
  X(comm_rank, MPI_Comm_rank, int(Handle, int*))                                     \
  X(comm_size, MPI_Comm_size, int(Handle, int*))                                     \
  X(comm_group, MPI_Comm_group, int(Handle, Handle*))                                \
  X(group_incl, MPI_Group_incl, int(Handle, int, const int*, Handle*))               \
  X(group_free, MPI_Group_free, int(Handle*))                                        \
  X(create_group, MPI_Comm_create_group, int(Handle, Handle, int, Handle*))          \
  X(set_errhandler, MPI_Comm_set_errhandler, int(Handle, Handle))                    \
  X(create_keyval, MPI_Comm_create_keyval, int(CopyHook*, DeleteHook*, int*, void*)) \
  X(set_attr, MPI_Comm_set_attr, int(Handle, int, void*))                            \
  X(get_attr, MPI_Comm_get_attr, int(Handle, int, void*, int*))                      \
  X(isend, MPI_Isend, int(const void*, int, Handle, int, int, Handle, Handle*))      \
  X(improbe, MPI_Improbe, int(int, int, Handle, int*, Handle*, Status*))             \
  X(get_count, MPI_Get_count, int(const Status*, Handle, int*))                      \
  X(imrecv, MPI_Imrecv, int(void*, int, Handle, Handle*, Handle*))                   \
  X(ibcast, MPI_Ibcast, int(void*, int, Handle, int, Handle, Handle*))               \
  X(ibarrier, MPI_Ibarrier, int(Handle, Handle*))                                    \
  X(test, MPI_Test, int(Handle*, int*, Status*))

template <class Abi>
struct MpiFunctions {
  using Handle = typename Abi::Handle;
  using Status = typename Abi::Status;
  using CopyHook = int(Handle, int, void*, void*, void*, int*);
  using DeleteHook = int(Handle, int, void*, void*);

  COLLIGO_MPI_FUNCTIONS(COLLIGO_DECLARE)

  explicit MpiFunctions(const Library& library) { COLLIGO_MPI_FUNCTIONS(COLLIGO_BIND) }
};

}  // namespace colligo::plugin
