// The start and the end of MPI in a process.
#pragma once

#include <string>

namespace colligo::mpi {

/// Throws before MPI_Init, and after MPI_Finalize.
[[gnu::noinline]] void check_running();

/// Prints `text`, fails this rank's communicators, and ends the process with `status`. The text is left out if another
/// rank has printed the same, or if it `is_consequence` of an error that another rank has printed.
[[noreturn]] void end_job(int status, const std::string& text, bool is_consequence);

std::string processor_name();

}  // namespace colligo::mpi
