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
  const std::string folder = plugin_path("mpi");
  if (!std::filesystem::exists(folder)) throw InvalidArgument(fmt::format("Colligo was built without {}", folder));
  if (folder.find_first_of(" :") != std::string::npos) {
    throw InvalidArgument(
        fmt::format("cannot preload from {:?}: install Colligo at a path with no space or colon", folder));
  }
  // A preloaded library claims its name, whatever a program's RPATH holds. The search path serves programs that open
  // "libmpi.so" later.
  prepend(program, "LD_PRELOAD", fmt::format("{0}/libmpi.so.12:{0}/libmpich.so.12", folder));
  prepend(program, "LD_LIBRARY_PATH", folder);
}

}  // namespace colligo::cli
