#pragma once

#include <colligo/buffer.hpp>
#include <memory>

#include "device/driver.hpp"
#include "device/launch_order.hpp"

namespace colligo::device {

/// Ties a call to its caller's stream, from when it is made until its result is used.
struct StreamDependency {
  Driver* driver = nullptr;  ///< Null for host memory, and for a call that was refused.
  Device stream;
  Event ready;                      ///< The work that the stream had when the call was made. Null if `captured`.
  Event done;                       ///< Set if the data is still moving when the call leaves the group's queue.
  LaunchOrder::Hold place;          ///< Held until the call has been launched, or has ended without a launch.
  std::weak_ptr<const void> owner;  ///< The call's, which lasts at least until it leaves the queue.
  bool blocking = false;            ///< The call runs inside the caller's own blocking call, so may use its stream.
  bool captured = false;            ///< The stream is capturing a graph.

  /// Makes the stream's later work follow the result. This is left until the caller asks for the result, so that
  /// what it enqueues until then overlaps with the call.
  void join() const {
    if (done && !driver->reached(done)) driver->follow(stream, done);
  }
};

}  // namespace colligo::device
