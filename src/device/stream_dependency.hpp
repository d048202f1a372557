#pragma once

#include <colligo/buffer.hpp>
#include <memory>

#include "device/driver.hpp"

namespace colligo::device {

/// Ties a call to its caller's stream, from when it is made until its result is used.
struct StreamDependency {
  Driver* driver = nullptr;  ///< Null for host memory, and for a call that was refused.
  Device stream;
  Event ready;                      ///< The work that the stream had when the call was made.
  Event done;                       ///< Set in the call's turn, if the data is still moving when that ends.
  std::weak_ptr<const void> owner;  ///< The call's, which lasts at least until its turn has ended.
  bool blocking = false;  ///< The turn runs inside the caller's own blocking call, so its stream is ours to use.

  /// Makes the stream's later work follow the result. This is left until the caller asks for the result, so that
  /// what it enqueues until then overlaps with the call.
  void join() const {
    if (done && !driver->reached(done)) driver->follow(stream, done);
  }
};

}  // namespace colligo::device
