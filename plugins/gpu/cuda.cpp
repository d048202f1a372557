#include "gpu/cuda.hpp"

#include <map>
#include <mutex>

#include "gpu/gpu.hpp"

namespace colligo::plugin {
namespace {

class Cuda : public CudaFunctions {
 public:
  static constexpr const char* name = "CUDA";
  using Saved = void*;

  int start() { return init(0); }
  static bool may_ask() { return true; }  // Before `init` the driver only answers with an error.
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

}  // namespace
}  // namespace colligo::plugin

void* COLLIGO_PLUGIN_ENTRY() {
  static colligo::device::Driver* const driver = new colligo::plugin::Gpu<colligo::plugin::Cuda>;
  return driver;
}
