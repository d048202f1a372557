#pragma once

#include <functional>

#include "unwaited.hpp"
#include "work_queue.hpp"

namespace colligo::adapter {

/// Extends torch's synchronization of a device, `of_device`, to this process's asynchronous calls on it. Throws if one
/// has failed and the program has not been told, because it is about to read the results.
inline void synchronize(c10::DeviceIndex device, const std::function<void()>& of_device) {
  if (WorkQueue::on_duty()) return of_device();  // A callback would wait for its own call, or for those behind it.
  if (PendingCall::any_on(device)) {
    const GilRelease blocking;
    poll_until(TimeLimit(Duration::max()), tick / 100, [&] { return check_interrupt(), !PendingCall::any_on(device); });
  }
  of_device();
  const GilRelease blocking;  // This thread may be the last to hold a queue.
  for (const auto& queue : WorkQueue::all()) {
    raise_if(failure_of([&] { raise_if(queue->unseen_failure()->take(queue->group().error())); }));
  }
}

}  // namespace colligo::adapter
