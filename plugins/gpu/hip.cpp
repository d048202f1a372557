#include "gpu/hip.hpp"

#include <atomic>

#include "gpu/gpu.hpp"

namespace colligo::plugin {
namespace {

class Hip : public HipFunctions {
 public:
  static constexpr const char* name = "HIP";
  using Saved = int;

  int start() {
    started_ = true;
    return init(0);
  }
  bool may_ask() const { return started_; }  // Any call would start the runtime.
  void forget() { take_last_error(); }       // Clears the error, or the program's next hipGetLastError would report it.

  int enter(int index, Saved& saved) {
    if (const int status = get_current(&saved)) return status;
    return set_current(index);
  }
  void leave(Saved saved) { set_current(saved); }

  int copy(void* to, const void* from, std::size_t bytes, void* stream) {
    return copy_of_kind(to, from, bytes, hip_infer_copy_kind, stream);
  }

  std::string explain(int status) { return get_error_string(status); }

 private:
  std::atomic<bool> started_ = false;  // Guards no other data.
};

}  // namespace
}  // namespace colligo::plugin

void* COLLIGO_PLUGIN_ENTRY() {
  static colligo::device::Driver* const driver = new colligo::plugin::Gpu<colligo::plugin::Hip>;
  return driver;
}
