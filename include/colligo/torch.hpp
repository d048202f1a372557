// Colligo as a c10d backend, for libtorch programs. Torch has no stable ABI, so the code behind this header is compiled
// with the program: link the CMake target `colligo::torch`.
#pragma once

#include <colligo/group.hpp>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace colligo {

/// Every method may be called from any thread. Errors are thrown as `c10::DistBackendError`.
/// Releasing the last reference finishes the queued calls and leaves the group.
class TorchBackend : public c10d::Backend {
 public:
  /// Performs the rendezvous, as `init` does. Each call creates an independent backend.
  static c10::intrusive_ptr<TorchBackend> create(const colligo::Options& options = {});

 protected:
  using c10d::Backend::Backend;
};

}  // namespace colligo
