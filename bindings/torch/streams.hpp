// Streams and events, through torch's device-generic interface: `cuda` and `xpu` tensors take the same path.
#pragma once

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <colligo/device.hpp>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "gil_release.hpp"

namespace colligo::adapter {

inline DeviceType type_of(c10::Device device) {
  if (device.is_xpu()) return DeviceType::xpu;
  return at::Context::hasROCM() ? DeviceType::hip : DeviceType::cuda;  // ROCm builds call their device "cuda".
}

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// Functions that the generic interface lacks in older versions of torch: a stream's handle in 2.10, and its capture
/// state in 2.11. They are found with `dlsym` in c10's device library, which is already loaded, so no vendor's headers
/// are needed.
struct OlderTorch {
  /// The device stream class's accessor, called on a `c10::Stream`, which is that class's only member.
  void* (*handle)(const c10::Stream*);
  int (*capture_state)(void* handle, int* state);

  OlderTorch(const char* library, const char* handle_name, const char* capture_name) {
    void* const loaded = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    const auto find = [&](const char* name) { return loaded && name ? dlsym(loaded, name) : nullptr; };
    handle = reinterpret_cast<decltype(handle)>(find(handle_name));
    capture_state = reinterpret_cast<decltype(capture_state)>(find(capture_name));
  }

  /// The result is cached for all devices, because a build of torch has only one kind of accelerator.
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

/// Wraps `c10::Event` with a device guard around each use. Without the guard, torch restores the thread's previous
/// device after each use, and opens a context there: on device 0, for a thread that has chosen none.
class Event {
 public:
  explicit Event(c10::Device device) : device_(device), event_(std::in_place, device.type()) {}
  Event(const Event&) = delete;
  ~Event() {
    failure_of([this] {
      const c10::DeviceGuard guard(device_);
      event_.reset();
    });
  }

  void record(c10::Stream stream) {
    const c10::DeviceGuard guard(device_);
    event_->record(stream);
  }

  void block(c10::Stream stream) const {
    const c10::DeviceGuard guard(device_);
    event_->block(stream);
  }

  bool reached() const {
    const c10::DeviceGuard guard(device_);
    return event_->query();
  }

 private:
  c10::Device device_;
  std::optional<c10::Event> event_;
};

/// A group's own stream and last call on each device. A group has one for collectives and one for messages.
class GroupStreams {
 public:
  /// The stream for asynchronous calls, taken on first use.
  c10::Stream own(c10::Device device) {
    const std::lock_guard lock(mutex_);
    if (const auto found = own_.find(device); found != own_.end()) return found->second;
    // Use the high-priority pool. Torch gives streams of the normal pool to callbacks and to the caller, whose work
    // could then queue behind a collective.
    const bool high_priority = true;
    const auto stream = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, high_priority);
    return own_.emplace(device, stream).first->second;
  }

  /// Makes `stream` wait for the group's last call on its device, with which the next may share a tensor.
  void follow_last_call(c10::Stream stream) {
    const std::lock_guard lock(mutex_);
    const auto last = last_.find(stream.device());
    if (last != last_.end() && last->second.stream != stream) last->second.done->block(stream);
  }

  void set_last_call(c10::Stream stream, std::shared_ptr<const Event> done) {
    const std::lock_guard lock(mutex_);
    last_.insert_or_assign(stream.device(), LastCall{stream, std::move(done)});
  }

  /// Whether the devices have finished all of the group's calls.
  bool idle() {
    const std::lock_guard lock(mutex_);
    return std::ranges::all_of(last_, [](const auto& entry) { return entry.second.done->reached(); });
  }

 private:
  struct LastCall {
    c10::Stream stream;
    std::shared_ptr<const Event> done;
  };

  std::mutex mutex_;
  std::unordered_map<c10::Device, c10::Stream> own_;
  std::unordered_map<c10::Device, LastCall> last_;
};

/// The stream on which one call runs. The call follows the work that the caller's stream had when the call was made,
/// and `join` makes a waiter's stream follow the call.
class CallStream {
 public:
  /// If `overlap`, the call runs on the group's own stream, beside the caller's later work. Otherwise it runs on
  /// `callers`.
  CallStream(std::shared_ptr<GroupStreams> group, c10::Stream callers, bool overlap, bool captured)
      : group_(std::move(group)),
        stream_(overlap ? group_->own(callers.device()) : callers),
        captured_(captured),
        ready_(overlap ? std::make_unique<Event>(callers.device()) : nullptr),
        done_(std::make_shared<Event>(callers.device())) {
    if (ready_) ready_->record(callers);
  }

  c10::Stream stream() const { return stream_; }
  Device device() const { return {type_of(stream_.device()), stream_.device_index(), native_handle(stream_)}; }

  // `begin` and `end` bracket the call's work. A captured call is not ordered with the group's other calls, because an
  // event recorded inside a capture cannot be used outside it, or the reverse.
  void begin() const {
    if (ready_) ready_->block(stream_);
    if (!captured_) group_->follow_last_call(stream_);
  }

  void end() {
    done_->record(stream_);
    if (!captured_) group_->set_last_call(stream_, done_);
  }

  /// Call `finished` and `join` only after `end`.
  bool finished() const { return captured_ || done_->reached(); }
  void join() const {
    const c10::Stream waiters = current_stream(stream_.device());
    if (waiters != stream_ && (!captured_ || is_capturing(waiters))) done_->block(waiters);
  }

  /// Keeps the caching allocator from reusing `tensor` before the call has finished. Needed if `join` was never called.
  void protect(const at::Tensor& tensor) const {
    if (!ready_ || tensor.device() != stream_.device() || !tensor.has_storage()) return;
    c10::impl::VirtualGuardImpl(stream_.device_type()).recordDataPtrOnStream(tensor.storage().data_ptr(), stream_);
  }

 private:
  std::shared_ptr<GroupStreams> group_;
  c10::Stream stream_;
  bool captured_;
  std::unique_ptr<Event> ready_;  ///< Null if the call runs on the caller's stream.
  std::shared_ptr<Event> done_;
};

}  // namespace colligo::adapter
