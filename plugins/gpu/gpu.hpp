// The driver for CUDA and HIP, written once over either one's table of functions.
#pragma once

#include <array>
#include <colligo/error.hpp>
#include <fstream>
#include <string>

#include "device/driver.hpp"
#include "gpu/constants.hpp"

namespace colligo::plugin {

/// `Api` is a table of functions, and evens out what differs between the two:
///   start()              starts the driver if need be, and returns a status
///   may_ask()            whether `get_attributes` can be called without starting it
///   enter(index, saved)  makes a device current, and returns a status; leave(saved) undoes that
///   explain(status)      the status in words; forget() clears the thread's last error
template <class Api>
class Gpu : public device::Driver {
 public:
  int count() override {
    check(api_.start(), "start");
    int devices = 0;
    check(api_.get_device_count(&devices), "count its devices");
    return devices;
  }

  // Identifies a device by host and PCI bus id, as NCCL does. UUIDs would not do: NCCL refuses two MIG instances of one
  // GPU, though their UUIDs differ.
  std::string identity(int index) override {
    int handle = 0;
    std::array<char, 32> bus{};
    check(api_.get_device(&handle, index), "find a device");
    check(api_.get_bus_id(bus.data(), bus.size(), handle), "identify a device");
    std::string host;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> host;
    return host + bus.data();
  }

  std::optional<int> holder(const void* address, int preferred) override {
    const Current current(*this, preferred);
    const Memory memory = look_up(address);
    if (memory.managed != 0) return preferred;
    if (memory.type == gpu::device_memory) return memory.device;
    return std::nullopt;
  }

  bool hidden_from_host(const void* address) override {
    if (!api_.may_ask()) return false;
    const Memory memory = look_up(address);
    return memory.type == gpu::device_memory && memory.managed == 0;
  }

  bool capturing(const Device& stream) override {
    const Current current(*this, stream.index);
    int state = 0;
    const int status = api_.is_capturing(stream.stream, &state);
    if (status == gpu::implicit_capture) {
      api_.forget();
      throw Error("the default stream cannot be used during graph capture on another stream");
    }
    check(status, "use the stream");
    return state != 0;
  }

  std::shared_ptr<void> open_stream(int index) override {
    const Current current(*this, index);
    void* stream = nullptr;
    check(api_.create_stream(&stream, gpu::non_blocking_stream), "create a stream");
    return {stream, [this, index](void* handle) { destroy(api_.destroy_stream, handle, index); }};
  }

  std::byte* pin(int index, std::size_t bytes) override {
    const Current current(*this, index);
    void* memory = nullptr;
    check(api_.allocate_pinned(&memory, bytes, gpu::portable_memory), "allocate pinned memory");
    return static_cast<std::byte*>(memory);
  }

  void copy(const Device& stream, void* to, const void* from, std::size_t bytes) override {
    const Current current(*this, stream.index);
    check(api_.copy(to, from, bytes, stream.stream), "copy");
  }

  device::Event record(const Device& stream) override {
    const Current current(*this, stream.index);
    auto event = std::make_shared<Event>(*this, stream.index);
    check(api_.record_event(event->handle, stream.stream), "record an event");
    return event;
  }

  void follow(const Device& stream, const device::Event& event) override {
    const Current current(*this, stream.index);
    check(api_.wait_event(stream.stream, static_cast<Event*>(event.get())->handle, 0), "order two streams");
  }

  bool reached(const device::Event& event) override {
    const Event& point = *static_cast<Event*>(event.get());
    const Current current(*this, point.index);
    const int status = api_.query_event(point.handle);
    if (status == gpu::not_ready) {
      api_.forget();
      return false;
    }
    check(status, "finish its work");
    return true;
  }

  void with_device(int index, const std::function<void()>& body) override {
    const Current current(*this, index);
    body();
  }

 protected:
  struct Memory {
    unsigned type = 0;
    unsigned managed = 0;
    int device = 0;
  };

  struct Event {
    Event(Gpu& owner, int device) : driver(owner), index(device) {
      driver.check(driver.api_.create_event(&handle, gpu::untimed_event), "create an event");
    }
    Event(const Event&) = delete;
    ~Event() { driver.destroy(driver.api_.destroy_event, handle, index); }

    Gpu& driver;
    int index;
    void* handle = nullptr;
  };

  // Makes a device current for a scope. It also sets the relaxed capture mode, because by default this thread's queries
  // and allocations would invalidate a graph that another thread is capturing.
  class Current {
   public:
    Current(Gpu& driver, int index) : api_(driver.api_) {
      driver.check(api_.enter(index, saved_), "use the device");
      api_.exchange_capture_mode(&mode_);
    }
    Current(const Current&) = delete;
    ~Current() {
      api_.exchange_capture_mode(&mode_);
      api_.leave(saved_);
    }

   private:
    Api& api_;
    typename Api::Saved saved_{};
    int mode_ = gpu::relaxed_capture;
  };

  void destroy(int (*how)(void*), void* handle, int index) noexcept {
    try {
      const Current current(*this, index);
      how(handle);
    } catch (const std::exception&) {
      // The driver has shut down, as it does at exit, and has freed the handle.
    }
  }

  Memory look_up(const void* address) {
    Memory memory;
    std::array attributes{gpu::attribute_memory_type, gpu::attribute_is_managed, gpu::attribute_device};
    std::array<void*, attributes.size()> answers{&memory.type, &memory.managed, &memory.device};
    if (api_.get_attributes(attributes.size(), attributes.data(), answers.data(), address) == 0) return memory;
    api_.forget();
    return {};
  }

  void check(int status, const char* action) {
    if (status == 0) return;
    api_.forget();
    throw Error(std::string(Api::name) + " cannot " + action + ": " + api_.explain(status));
  }

  Api api_;
};

}  // namespace colligo::plugin
