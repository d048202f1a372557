#include "device/plugins.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <colligo/error.hpp>
#include <filesystem>

namespace colligo::device {
namespace {

namespace fs = std::filesystem;

constexpr std::array device_types{DeviceType::cuda, DeviceType::hip, DeviceType::xpu};
constexpr std::array vendor_backends{Backend::nccl, Backend::rccl, Backend::ccl};

// The command and the tests hold the library's code themselves, in a folder next to the library's.
fs::path find_plugin_folder() {
  Dl_info symbol{};
  link_map* object = nullptr;
  dladdr1(device_types.data(), &symbol, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP);
  std::error_code ignored;
  if (*object->l_name != '\0') return fs::absolute(object->l_name, ignored).parent_path() / "colligo";
  const fs::path root = fs::read_symlink("/proc/self/exe", ignored).parent_path().parent_path();
  const fs::path installed = root / COLLIGO_LIBDIR / "colligo";
  return fs::exists(installed, ignored) ? installed : root / "lib/colligo";
}

// Found at load time, because the library's path may be relative to a directory that the process later leaves.
const fs::path plugin_folder = find_plugin_folder();

void* open_plugin(std::string_view name) {
  const fs::path path = plugin_folder / fmt::format("{}.so", name);
  if (!fs::exists(path)) throw Error(fmt::format("Colligo was built without {}", path.string()));
  void* plugin = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = plugin != nullptr ? dlsym(plugin, "colligo_plugin_" COLLIGO_PLUGIN_ABI) : nullptr;
  if (entry == nullptr) throw Error(dlerror());
  return reinterpret_cast<void* (*)()>(entry)();
}

// A failure is not remembered: the process may yet load the library, as `import torch` does.
template <class Interface>
class Plugin {
 public:
  Interface& load(std::string_view name) {
    if (Interface* known = loaded()) return *known;
    try {
      // A plugin makes its object once, so threads that race here get the same one.
      auto* made = static_cast<Interface*>(open_plugin(name));
      object_.store(made, std::memory_order_release);
      return *made;
    } catch (const std::exception& error) {
      throw InvalidArgument(fmt::format("{} is not available: {}", name, error.what()));
    }
  }

  Interface* loaded() const { return object_.load(std::memory_order_acquire); }  // Pairs with the store in `load`.

 private:
  std::atomic<Interface*> object_ = nullptr;
};

std::array<Plugin<Driver>, device_types.size()> drivers;
std::array<Plugin<Vendor>, vendor_backends.size()> vendors;

template <class Table, class Value>
std::size_t place_in(const Table& table, Value value) {
  const auto found = std::ranges::find(table, value);
  if (found == table.end()) throw InvalidArgument(fmt::format("\"{}\" has no plugin", name(value)));
  return static_cast<std::size_t>(found - table.begin());
}

// Takes up the CUDA driver if the process has loaded it since the last look. Other drivers cannot be asked about an
// address without starting them, so they count only once a call has used them.
void notice_cuda() {
  static std::atomic<unsigned long long> objects_seen = 0;  // Relaxed: a stale value costs one more look.
  const auto look = [](dl_phdr_info* object, std::size_t, void* seen) -> int {
    if (object->dlpi_adds == objects_seen.load(std::memory_order_relaxed)) return -1;
    *static_cast<unsigned long long*>(seen) = object->dlpi_adds;
    return std::string_view(object->dlpi_name).find("/libcuda.so") != std::string_view::npos ? 1 : 0;
  };
  unsigned long long seen = 0;
  const int found = dl_iterate_phdr(look, &seen);
  if (found < 0) return;
  try {
    if (found > 0) driver(DeviceType::cuda);
  } catch (const InvalidArgument&) {
    // Without the plugin there is nobody to ask.
  }
  objects_seen.store(seen, std::memory_order_relaxed);
}

}  // namespace

Driver& driver(DeviceType type) { return drivers[place_in(device_types, type)].load(name(type)); }

Vendor& vendor(Backend backend) {
  const std::size_t place = place_in(vendor_backends, backend);
  // Only oneCCL is of use without a device.
  if (backend != Backend::ccl) driver(device_types[place]);
  return vendors[place].load(name(backend));
}

Backend vendor_backend(DeviceType type) {
  return type == DeviceType::cpu ? Backend::ccl : vendor_backends[place_in(device_types, type)];
}

DeviceType hidden_on(const void* address) {
  if (drivers[place_in(device_types, DeviceType::cuda)].loaded() == nullptr) notice_cuda();
  for (std::size_t place = 0; place < drivers.size(); ++place) {
    Driver* known = drivers[place].loaded();
    if (known != nullptr && known->hidden_from_host(address)) return device_types[place];
  }
  return DeviceType::cpu;
}

}  // namespace colligo::device

namespace colligo {

std::vector<Backend> available_backends() {
  std::vector<Backend> backends{Backend::automatic, Backend::shm};
  for (const Backend backend : device::vendor_backends) {
    try {
      device::vendor(backend);
      backends.push_back(backend);
    } catch (const InvalidArgument&) {
      // `backend_named` tells why.
    }
  }
  return backends;
}

Backend backend_named(std::string_view wanted) {
  std::string reason = "it is unknown";
  for (const Backend backend : {Backend::automatic, Backend::shm}) {
    if (name(backend) == wanted) return backend;
  }
  for (const Backend backend : device::vendor_backends) {
    if (name(backend) != wanted) continue;
    try {
      device::vendor(backend);
      return backend;
    } catch (const InvalidArgument& error) {
      reason = error.what();
    }
  }
  std::vector<std::string_view> names;
  for (const Backend backend : available_backends()) names.push_back(name(backend));
  throw InvalidArgument(
      fmt::format("cannot use the backend \"{}\": {}; available: {}", wanted, reason, fmt::join(names, ", ")));
}

int device_count(DeviceType type) {
  if (type == DeviceType::cpu) return 1;
  try {
    return device::driver(type).count();
  } catch (const Error&) {
    return 0;
  }
}

}  // namespace colligo
