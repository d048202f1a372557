#include "mpiexec/library.hpp"

#include <fmt/core.h>

#include <colligo/error.hpp>
#include <filesystem>

#include "util/plugins.hpp"
#include "util/settings.hpp"

namespace colligo::cli {
namespace {

/// Puts `entry` first in the list that the variable `name` would have had for `program`.
void prepend(Program& program, const char* name, const std::string& entry) {
  const auto [variable, is_new] = program.environment.emplace(name, "");
  const std::string rest = is_new ? settings::read(name).value_or("") : variable->second;
  variable->second = rest.empty() ? entry : fmt::format("{}:{}", entry, rest);
}

}  // namespace

void substitute_mpi_library(Program& program) {
  const std::filesystem::path library = plugin_path("mpi/libmpi.so.12");
  if (!exists(library)) throw InvalidArgument(fmt::format("Colligo was built without {}", library.string()));
  if (library.string().find_first_of(" :") != std::string::npos) {
    throw InvalidArgument(
        fmt::format("the dynamic linker cannot preload {:?}: install Colligo at a path with no space "
                    "or colon",
                    library.string()));
  }
  // Preloading wins over a program's RPATH. The search path serves programs that open the library later by another of
  // its names, and those whose own library is not installed.
  prepend(program, "LD_PRELOAD", library);
  prepend(program, "LD_LIBRARY_PATH", library.parent_path());
}

}  // namespace colligo::cli
