// Intel's devices, through SYCL. Nothing here is a kernel, so any C++ compiler builds it.
#include <cstdlib>
#include <map>
#include <mutex>
#include <sycl/sycl.hpp>
#include <vector>

#include "device/driver.hpp"
#include "plugin.hpp"

namespace colligo::plugin {
namespace {

// Numbered as in torch and oneCCL: the GPUs of the first Level Zero platform, where each tile is one.
// Other devices count only where there are none of those and the user has selected them.
std::vector<sycl::device> find_devices() {
  for (const sycl::platform& platform : sycl::platform::get_platforms()) {
    if (platform.get_backend() != sycl::backend::ext_oneapi_level_zero) continue;
    if (auto gpus = platform.get_devices(sycl::info::device_type::gpu); !gpus.empty()) return gpus;
  }
  return std::getenv("ONEAPI_DEVICE_SELECTOR") != nullptr ? sycl::device::get_devices() : std::vector<sycl::device>();
}

template <class Body>
auto translated(const char* action, Body body) {
  try {
    return body();
  } catch (const sycl::exception& error) {
    throw Error(std::string("SYCL cannot ") + action + ": " + error.what());
  }
}

class Sycl final : public device::Driver {
 public:
  int count() override { return static_cast<int>(devices_.size()); }

  std::string identity(int index) override {
    return translated("identify a device", [&] {
      const sycl::device& device = devices_[index];
      if (!device.has(sycl::aspect::ext_intel_device_info_uuid)) return device.get_info<sycl::info::device::name>();
      const auto uuid = device.get_info<sycl::ext::intel::info::device::uuid>();
      return std::string(uuid.begin(), uuid.end());
    });
  }

  std::optional<int> holder(const void* address, int preferred) override {
    return translated("look up an address", [&]() -> std::optional<int> {
      const sycl::context context = default_queue(preferred).get_context();
      const sycl::usm::alloc kind = sycl::get_pointer_type(address, context);
      if (kind == sycl::usm::alloc::shared) return preferred;
      if (kind != sycl::usm::alloc::device) return std::nullopt;
      return static_cast<int>(std::ranges::find(devices_, sycl::get_pointer_device(address, context)) -
                              devices_.begin());
    });
  }

  bool hidden_from_host(const void* address) override {
    const std::scoped_lock lock(mutex_);
    return !queues_.empty() &&
           sycl::get_pointer_type(address, queues_.begin()->second.get_context()) == sycl::usm::alloc::device;
  }

  bool capturing(const Device& stream) override {
    return queue_of(stream).ext_oneapi_get_state() == sycl::ext::oneapi::experimental::queue_state::recording;
  }

  std::shared_ptr<void> open_stream(int index) override { return std::make_shared<sycl::queue>(make_queue(index)); }

  std::byte* pin(int index, std::size_t bytes) override {
    void* memory = translated("allocate pinned memory", [&] { return sycl::malloc_host(bytes, default_queue(index)); });
    if (memory == nullptr) throw Error("SYCL cannot allocate pinned memory");
    return static_cast<std::byte*>(memory);
  }

  void copy(const Device& stream, void* to, const void* from, std::size_t bytes) override {
    translated("copy", [&] { queue_of(stream).memcpy(to, from, bytes); });
  }

  device::Event record(const Device& stream) override {
    return translated("record an event",
                      [&] { return std::make_shared<sycl::event>(queue_of(stream).ext_oneapi_submit_barrier()); });
  }

  void follow(const Device& stream, const device::Event& event) override {
    translated("order two queues", [&] { queue_of(stream).ext_oneapi_submit_barrier({event_of(event)}); });
  }

  bool reached(const device::Event& event) override {
    return translated("finish its work", [&] {
      return event_of(event).get_info<sycl::info::event::command_execution_status>() ==
             sycl::info::event_command_status::complete;
    });
  }

  // SYCL has no current device.
  void with_device(int /*index*/, const std::function<void()>& body) override { body(); }

 private:
  static const sycl::event& event_of(const device::Event& event) { return *static_cast<sycl::event*>(event.get()); }

  // In the platform's default context, which is where torch and `sycl::queue(device)` allocate.
  sycl::queue make_queue(int index) const {
    return translated("create a queue",
                      [&] { return sycl::queue(devices_[index], sycl::property::queue::in_order()); });
  }

  sycl::queue& default_queue(int index) {
    const std::scoped_lock lock(mutex_);
    if (!queues_.contains(index)) queues_.emplace(index, make_queue(index));
    return queues_.at(index);
  }

  sycl::queue& queue_of(const Device& stream) {
    return stream.stream != nullptr ? *static_cast<sycl::queue*>(stream.stream) : default_queue(stream.index);
  }

  const std::vector<sycl::device> devices_ = translated("list its devices", find_devices);
  std::mutex mutex_;
  std::map<int, sycl::queue> queues_;
};

}  // namespace
}  // namespace colligo::plugin

void* COLLIGO_PLUGIN_ENTRY() {
  static colligo::device::Driver* const driver = new colligo::plugin::Sycl;
  return driver;
}
