// Which of a system's MPI libraries this process should use.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "plugin.hpp"

namespace colligo::plugin {

enum class MpiFamily : std::uint8_t { open_mpi, mpich, unknown };

struct MpiLibrary {
  Library code;
  MpiFamily family;
};

/// Returns the text of MPI_Get_library_version.
std::string describe(const Library& library);

/// Whether Colligo's own MPI library is loaded. Then the functions below find no MPI at all, because another one's
/// calls of its own functions could reach Colligo's.
bool process_uses_colligo();

/// Checks without loading any library.
bool some_mpi_is_installed();

/// The library that the program has initialised, if any. Throws InvalidArgument if its family is unknown.
std::optional<MpiLibrary> running_mpi();

/// Whether an MPI launcher started this process as one of its ranks. Anywhere else, initialising MPI would make a job
/// of one, or abort.
bool started_by_mpi_launcher();

/// Loads the library that matches the launcher, if one is installed.
std::optional<MpiLibrary> launchers_mpi();

}  // namespace colligo::plugin
