#include "bootstrap/program.hpp"

#include <fmt/core.h>

#include <colligo/program.hpp>
#include <filesystem>
#include <fstream>
#include <mutex>

#include "util/digest.hpp"

namespace colligo {
namespace bootstrap {
namespace {

std::mutex script_mutex;
std::string script_identity;  // Empty unless `set_program` was called.

std::string identity_of(std::string_view name, const Digest& contents) {
  return fmt::format("{} (checksum {:016x})", name, contents.value());
}

std::string executable_identity() {
  constexpr const char* self = "/proc/self/exe";
  std::error_code ignored;
  std::string name = std::filesystem::read_symlink(self, ignored).filename();
  if (constexpr std::string_view mark = " (deleted)"; name.ends_with(mark)) name.resize(name.size() - mark.size());
  // Reads only the start, since an executable may have gigabytes. That holds the linker's build id, a hash of the rest.
  std::string start(64 << 10, '\0');
  std::ifstream(self, std::ios::binary).read(start.data(), std::ssize(start));
  return identity_of(name, Digest().add(start).add(std::filesystem::file_size(self, ignored)));
}

}  // namespace

std::string program_identity() {
  const std::lock_guard lock(script_mutex);
  return script_identity.empty() ? executable_identity() : script_identity;
}

}  // namespace bootstrap

void set_program(std::string_view name, std::string_view source) {
  const std::lock_guard lock(bootstrap::script_mutex);
  bootstrap::script_identity = bootstrap::identity_of(name, Digest().add(source));
}

}  // namespace colligo
