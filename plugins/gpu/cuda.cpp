#include "gpu/cuda.hpp"

#include <map>
#include <mutex>

#include "gpu/convert_keys.hpp"
#include "gpu/gpu.hpp"

namespace colligo::plugin {
namespace {

class Cuda : public CudaFunctions {
 public:
  static constexpr const char* name = "CUDA";
  using Saved = void*;

  int start() { return init(0); }
  static bool may_ask() { return true; }  // Before `init`, a query just returns an error.
  static void forget() {}                 // Only the runtime API has a last error.

  // The primary context is the one that the runtime API, and so every framework, uses.
  int enter(int index, Saved& /*saved*/) {
    const std::scoped_lock lock(mutex_);
    void*& context = contexts_[index];
    if (context == nullptr) {
      int handle = 0;
      if (const int status = get_device(&handle, index)) return status;
      if (const int status = retain_context(&context, handle)) return status;
    }
    return push_context(context);
  }
  void leave(Saved& saved) { pop_context(&saved); }

  std::string explain(int status) {
    const char* text = nullptr;
    get_error_string(status, &text);
    return text != nullptr ? text : "error " + std::to_string(status);
  }

 private:
  std::mutex mutex_;
  std::map<int, void*> contexts_;
};

class CudaDriver final : public Gpu<Cuda> {
 public:
  std::shared_ptr<void> allocate(int index, std::size_t bytes) override {
    const Current current(*this, index);
    void* memory = nullptr;
    check(api_.allocate_on_device(&memory, bytes), "allocate device memory");
    return {memory, [this, index](void* address) { destroy(api_.free_on_device, address, index); }};
  }

  void convert_keys(const Device& stream, const device::KeyConversion& conversion) override {
    constexpr unsigned threads = 256;
    const Current current(*this, stream.index);
    void* argument = const_cast<device::KeyConversion*>(&conversion);
    check(api_.launch_kernel(kernel(stream.index), (conversion.count + threads - 1) / threads, 1, 1, threads, 1, 1, 0,
                             stream.stream, &argument, nullptr),
          "launch a kernel");
  }

 private:
  /// Has the driver compile the kernel for the current device, once.
  void* kernel(int index) {
    const std::scoped_lock lock(mutex_);
    void*& function = kernels_[index];
    if (function != nullptr) return function;
    void* module = nullptr;
    check(api_.load_module(&module, convert_keys_ptx), "compile a kernel");
    check(api_.get_function(&function, module, "convert_keys"), "find a kernel");
    return function;
  }

  std::mutex mutex_;
  std::map<int, void*> kernels_;
};

}  // namespace
}  // namespace colligo::plugin

void* COLLIGO_PLUGIN_ENTRY() {
  static colligo::device::Driver* const driver = new colligo::plugin::CudaDriver;
  return driver;
}
