// Streams and events, through torch's device-generic interface: `cuda` and `xpu` tensors take the same path.
#pragma once

#include <ATen/Context.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <colligo/device.hpp>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "blocking.hpp"

namespace colligo::adapter {

inline DeviceType type_of(c10::Device device) {
  if (device.is_xpu()) return DeviceType::xpu;
  return at::Context::hasROCM() ? DeviceType::hip : DeviceType::cuda;  // ROCm builds call their device "cuda".
}

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// What the generic interface lacks in older versions (a stream's handle in 2.10, its capture state in 2.11) is taken
/// by name from the device's own part of c10, which is loaded by now. That needs no vendor's headers.
struct OlderTorch {
  void* (*handle)(const c10::Stream*);  ///< A method of a class whose one member is the generic stream.
  int (*capture_state)(void* handle, int* state);

  OlderTorch(const char* library, const char* handle_name, const char* capture_name) {
    void* const loaded = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    const auto find = [&](const char* name) { return loaded && name ? dlsym(loaded, name) : nullptr; };
    handle = reinterpret_cast<decltype(handle)>(find(handle_name));
    capture_state = reinterpret_cast<decltype(capture_state)>(find(capture_name));
  }

  /// A build of torch has one kind of accelerator.
  static const OlderTorch& of(c10::Device device) {
    static const OlderTorch functions = [type = type_of(device)]() -> OlderTorch {
      if (type == DeviceType::xpu) return {"libc10_xpu.so", "_ZNK3c103xpu9XPUStream5queueEv", nullptr};
      if (type == DeviceType::hip) return {"libc10_hip.so", "_ZNK3c103hip9HIPStream6streamEv", "hipStreamIsCapturing"};
      return {"libc10_cuda.so", "_ZNK3c104cuda10CUDAStream6streamEv", "cudaStreamIsCapturing"};
    }();
    return functions;
  }
};

template <class Stream>
void* native_handle(const Stream& stream) {
  if constexpr (requires { stream.native_handle(); }) {
    return stream.native_handle();
  } else {
    const auto handle = OlderTorch::of(stream.device()).handle;
    TORCH_CHECK(handle != nullptr, "tensors on ", stream.device(), " need torch 2.11 or newer");
    return handle(&stream);
  }
}

template <class Stream>
bool is_capturing(const Stream& stream) {
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  } else {
    const auto capture_state = OlderTorch::of(stream.device()).capture_state;
    int state = 0;
    return capture_state != nullptr && capture_state(native_handle(stream), &state) == 0 && state != 0;
  }
}

/// A stream for each device, taken on first use.
class OwnStreams {
 public:
  c10::Stream on(c10::Device device) {
    const std::lock_guard lock(mutex_);
    if (const auto found = streams_.find(device); found != streams_.end()) return found->second;
    // Torch hands out the other pool to callbacks and to the caller, whose work would then queue behind ours.
    const bool high_priority = true;
    const auto stream = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, high_priority);
    return streams_.emplace(device, stream).first->second;
  }

  /// Whether the devices have finished all that was put on these streams.
  bool idle() {
    const std::lock_guard lock(mutex_);
    return std::ranges::all_of(streams_, [](const auto& entry) { return entry.second.query(); });
  }

 private:
  std::mutex mutex_;
  std::unordered_map<c10::Device, c10::Stream> streams_;
};

/// Orders one call, which runs on `own`, after what the caller's stream held when it was made, and before what the
/// stream of whoever waits for it gets afterwards.
class Handover {
 public:
  explicit Handover(c10::Stream own) : own_(own), ready_(own.device_type()), done_(own.device_type()) {
    ready_.record(current_stream(own.device()));
  }

  c10::Stream stream() const { return own_; }
  Device device() const { return {type_of(own_.device()), own_.device_index(), native_handle(own_)}; }

  void begin() const { ready_.block(own_); }
  void end() { done_.record(own_); }

  /// These two come after `end`.
  bool finished() const { return done_.query(); }
  void join() const { done_.block(current_stream(own_.device())); }

  /// For a call that nobody joined: keeps the caching allocator from reusing `tensor` before the call has finished.
  void protect(const at::Tensor& tensor) const {
    if (tensor.device() != own_.device() || !tensor.has_storage()) return;
    c10::impl::VirtualGuardImpl(own_.device_type()).recordDataPtrOnStream(tensor.storage().data_ptr(), own_);
  }

 private:
  c10::Stream own_;
  c10::Event ready_;
  c10::Event done_;
};

}  // namespace colligo::adapter
