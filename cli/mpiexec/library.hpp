#pragma once

#include "run/job.hpp"

namespace colligo::cli {

/// Sets the variables that make `program` use Colligo's MPI library in place of the one that it was built for. Throws
/// InvalidArgument if the library is missing.
void substitute_mpi_library(Program& program);

}  // namespace colligo::cli
