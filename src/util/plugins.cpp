#include "util/plugins.hpp"

#include <dlfcn.h>
#include <fmt/core.h>
#include <link.h>

#include <colligo/error.hpp>
#include <filesystem>

namespace colligo {
namespace {

namespace fs = std::filesystem;

// Returns the folder `colligo` beside the shared library. The command and the tests link the library's code statically,
// so for them the folder is found from the executable, which lies in a sibling of the library's folder.
fs::path find_plugin_folder() {
  Dl_info symbol{};
  link_map* object = nullptr;
  dladdr1(reinterpret_cast<void*>(&find_plugin_folder), &symbol, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP);
  std::error_code ignored;
  if (*object->l_name != '\0') return fs::absolute(object->l_name, ignored).parent_path() / "colligo";
  const fs::path root = fs::read_symlink("/proc/self/exe", ignored).parent_path().parent_path();
  const fs::path installed = root / COLLIGO_LIBDIR / "colligo";
  return fs::exists(installed, ignored) ? installed : root / "lib/colligo";
}

// Found at load time, because the library's path may be relative to a directory that the process later leaves.
const fs::path plugin_folder = find_plugin_folder();

}  // namespace

std::string plugin_path(std::string_view name) { return plugin_folder / name; }

void* open_plugin(std::string_view name) {
  try {
    const fs::path path = plugin_path(fmt::format("{}.so", name));
    if (!fs::exists(path)) throw Error(fmt::format("Colligo was built without {}", path.string()));
    void* plugin = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    void* entry = plugin != nullptr ? dlsym(plugin, "colligo_plugin_" COLLIGO_PLUGIN_ABI) : nullptr;
    if (entry == nullptr) throw Error(dlerror());
    return reinterpret_cast<void* (*)()>(entry)();
  } catch (const std::exception& error) {
    throw InvalidArgument(fmt::format("{} is not available: {}", name, error.what()));
  }
}

}  // namespace colligo
