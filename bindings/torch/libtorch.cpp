// The adapter for a C++ program.
#include <cstdlib>

#include "backend.hpp"

namespace colligo {

c10::intrusive_ptr<TorchBackend> TorchBackend::create(const colligo::Options& options) {
  // Exit handlers run in reverse, so this one ends the workers before torch's own statics are destroyed.
  [[maybe_unused]] static const int registered = std::atexit([] { adapter::WorkQueue::close_all(); });
  return c10::make_intrusive<adapter::Adapter>(adapter::Adapter::CreationArgs::meet(options));
}

}  // namespace colligo
