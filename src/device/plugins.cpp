#include "device/plugins.hpp"

#include <fmt/core.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <colligo/error.hpp>

#include "util/plugins.hpp"

namespace colligo::device {
namespace {

constexpr std::array device_types{DeviceType::cuda, DeviceType::hip, DeviceType::xpu};
constexpr std::array vendor_backends{Backend::nccl, Backend::rccl, Backend::ccl};

std::array<Plugin<Driver>, device_types.size()> drivers;
std::array<Plugin<Vendor>, vendor_backends.size()> vendors;

template <class Table, class Value>
std::size_t place_in(const Table& table, Value value) {
  const auto found = std::ranges::find(table, value);
  if (found == table.end()) throw InvalidArgument(fmt::format("\"{}\" has no plugin", name(value)));
  return static_cast<std::size_t>(found - table.begin());
}

// Loads the CUDA plugin if the process has loaded libcuda since the last check. The other drivers cannot be asked about
// an address without initialising them, so `hidden_on` asks them only once a call has used them.
void notice_cuda() {
  static std::atomic<unsigned long long> objects_seen = 0;  // Relaxed: a stale value costs one more scan.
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
    // The plugin cannot be loaded, so addresses go unchecked.
  }
  objects_seen.store(seen, std::memory_order_relaxed);
}

}  // namespace

Driver& driver(DeviceType type) { return drivers[place_in(device_types, type)].load(name(type)); }

Vendor& vendor(Backend backend) {
  const std::size_t place = place_in(vendor_backends, backend);
  // NCCL and RCCL need their device's driver, so load that first. oneCCL also works on host memory.
  if (backend != Backend::ccl) driver(device_types[place]);
  return vendors[place].load(name(backend));
}

bool has_vendor(DeviceType type) {
  try {
    vendor(vendor_backend(type));
    return true;
  } catch (const InvalidArgument&) {
    return false;
  }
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

int device_count(DeviceType type) {
  if (type == DeviceType::cpu) return 1;
  try {
    return device::driver(type).count();
  } catch (const Error&) {
    return 0;
  }
}

}  // namespace colligo
