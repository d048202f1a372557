#pragma once

#include <colligo/buffer.hpp>
#include <memory>

#include "device/driver.hpp"
#include "device/launch_order.hpp"

namespace colligo::device {

/// The events that order a call with its caller's stream. Kept from when the call is made until its result is used.
struct StreamDependency {
  Driver* driver = nullptr;  ///< Null for host memory, and for a call that was refused.
  Device stream;
  Event ready;  ///< Recorded on `stream` when the call was made. Null if `captured`.
  Event done;   ///< Set if the data is still moving when the call leaves the group's queue.
  /// The call's place in the launch order, held until it has been launched or has ended without a launch.
  LaunchOrder::Hold place;
  std::weak_ptr<const void> owner;  ///< `Call::owner`, which lives at least until the call leaves the queue.
  bool blocking = false;            ///< The caller is blocked in the call, so it may run directly on `stream`.
  bool captured = false;            ///< The stream is capturing a graph.

  /// Makes the stream's later work follow the result. This is left until the caller asks for the result, so that
  /// what it enqueues until then overlaps with the call.
  void join() const {
    if (done && !driver->reached(done)) driver->follow(stream, done);
  }
};

}  // namespace colligo::device
