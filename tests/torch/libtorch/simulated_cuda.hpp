// Makes the simulated GPUs of tests/device torch's "cuda" device, as far as streams, events and plain tensors go.
#pragma once

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <future>
#include <mutex>
#include <vector>

#include "../../device/simulated/machine.hpp"

extern "C" {
unsigned simulated_contexts();
int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(std::intptr_t* context, int device);
int cuCtxPushCurrent_v2(std::intptr_t context);
int cuCtxPopCurrent_v2(std::intptr_t* context);
int cuMemAlloc_v2(void** address, std::size_t bytes);
int cuStreamCreate(void** stream, unsigned);
int cuStreamBeginCapture_v2(void* stream, int);
int cuStreamEndCapture(void* stream, void**);
int cuGraphLaunch(void* graph, void* stream);
int cuStreamIsCapturing(void* stream, int* state);
int cuStreamWaitEvent(void* stream, void* event, unsigned);
int cuEventCreate(void** event, unsigned);
int cuEventDestroy_v2(void* event);
int cuEventRecord(void* event, void* stream);
int cuEventQuery(void* event);
}

/// A process uses one device. A stream's id is its handle.
///
/// Each thread begins on device 0. As in torch 2.11, setting a device opens a context there, a guard restores a device
/// without doing so, and each use of an event sets the event's device and then sets the earlier one again.
class SimulatedCuda final : public c10::impl::DeviceGuardImplInterface {
 public:
  explicit SimulatedCuda(int index) : device_(c10::kCUDA, static_cast<c10::DeviceIndex>(index)) {
    TORCH_CHECK(cuInit(0) == 0 && cuDevicePrimaryCtxRetain(&context_, index) == 0);
    default_ = getNewStream(device_, 0).id();
    const c10::impl::DeviceGuardImplRegistrar registered(c10::kCUDA, this);
  }

  /// How often the caching allocator would have been told to hold memory back.
  mutable std::atomic<int> held_back = 0;

  at::Tensor empty(std::int64_t count) const {
    void* address = nullptr;
    call(cuMemAlloc_v2, &address, count * sizeof(float));
    c10::Storage storage(c10::Storage::use_byte_size_t(), count * sizeof(float), c10::DataPtr(address, device_));
    auto tensor = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CUDA), caffe2::TypeMeta::Make<float>());
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous({count});
    return tensor;
  }

  /// Runs `kernel` on the tensor's elements, in the order of the current stream.
  void launch(const at::Tensor& tensor, const std::function<void(float*)>& kernel) const {
    auto* elements = reinterpret_cast<float*>(simulated::resolve(tensor.data_ptr(), tensor.nbytes()));
    simulated::enqueue(handle(getStream(device_)), [=] { kernel(elements); });
  }

  c10::Device device() const { return device_; }
  static void* handle(c10::Stream stream) { return reinterpret_cast<void*>(stream.id()); }

  template <class Function, class... Arguments>
  int attempt(Function function, Arguments... arguments) const {
    cuCtxPushCurrent_v2(context_);
    const int status = function(arguments...);
    std::intptr_t popped = 0;
    cuCtxPopCurrent_v2(&popped);
    return status;
  }

  template <class Function, class... Arguments>
  void call(Function function, Arguments... arguments) const {
    TORCH_CHECK(attempt(function, arguments...) == 0, "the simulated driver refused a call");
  }

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return simulated::devices; }
  c10::Device getDevice() const override { return {c10::kCUDA, current_device}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_device = device.index(); }

  void setDevice(c10::Device device) const override {
    std::intptr_t context = 0;
    cuDevicePrimaryCtxRetain(&context, device.index());
    current_device = device.index();
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device) const override {
    return c10::Stream(c10::Stream::UNSAFE, device_, current != 0 ? current : default_);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = getStream(device_);
    current = stream.id();
    return before;
  }

  c10::Stream getNewStream(c10::Device, int) const override {
    void* stream = nullptr;
    call(cuStreamCreate, &stream, 1U);
    return c10::Stream(c10::Stream::UNSAFE, device_, reinterpret_cast<c10::StreamId>(stream));
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    const std::lock_guard lock(mutex_);
    return pooled_.emplace_back(getNewStream(device, 0));
  }

  void finish_pooled_streams() const {
    std::unique_lock lock(mutex_);
    const std::vector<c10::Stream> streams = pooled_;
    lock.unlock();
    for (const c10::Stream stream : streams) {
      const auto reached = std::make_shared<std::promise<void>>();
      simulated::enqueue(handle(stream), [reached] { reached->set_value(); });
      reached->get_future().wait();
    }
  }

  // NOLINTBEGIN(modernize-use-override, clang-diagnostic-inconsistent-missing-override): torch 2.10 lacks both.
  void* getStreamNativeHandle(c10::Stream stream) const { return handle(stream); }

  bool isStreamCapturing(const c10::Stream& stream) const {
    int state = 0;
    call(cuStreamIsCapturing, handle(stream), &state);
    return state != 0;
  }
  // NOLINTEND(modernize-use-override, clang-diagnostic-inconsistent-missing-override)

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    setDevice(exchangeDevice(device_));
    if (*event == nullptr) call(cuEventCreate, event, 2U);
    call(cuEventRecord, *event, handle(stream));
  }

  void block(void* event, const c10::Stream& stream) const override {
    setDevice(exchangeDevice(device_));
    call(cuStreamWaitEvent, handle(stream), event, 0U);
  }

  bool queryEvent(void* event) const override { return attempt(cuEventQuery, event) == 0; }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    setDevice(exchangeDevice(device_));
    attempt(cuEventDestroy_v2, event);
  }

  void recordDataPtrOnStream(const c10::DataPtr&, const c10::Stream&) const override { ++held_back; }

 private:
  static inline thread_local c10::StreamId current = 0;
  static inline thread_local c10::DeviceIndex current_device = 0;

  c10::Device device_;
  std::intptr_t context_ = 0;
  c10::StreamId default_ = 0;
  mutable std::mutex mutex_;
  mutable std::vector<c10::Stream> pooled_;
};
