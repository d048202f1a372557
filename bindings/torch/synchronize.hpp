#pragma once

#include <functional>

#include "unwaited.hpp"
#include "work_queue.hpp"

namespace colligo::adapter {

/// Waits until this process's asynchronous calls on `device` have been launched, and then runs `of_device`, torch's own
/// synchronization. Throws any failure of those calls that the program has not seen, because it will now read the
/// results.
inline void synchronize(c10::DeviceIndex device, const std::function<void()>& of_device) {
  // Inside a callback, waiting would deadlock on the callback's own call, or on those queued behind it.
  if (WorkQueue::in_worker_or_callback()) return of_device();
  if (PendingCall::any_on(device)) {
    const GilRelease blocking;
    poll_until(TimeLimit(Duration::max()), tick / 100, [&] { return check_interrupt(), !PendingCall::any_on(device); });
  }
  of_device();
  const GilRelease blocking;  // This thread may drop the last reference to a queue, which can block.
  for (const auto& queue : WorkQueue::all()) {
    raise_if(failure_of([&] { raise_if(queue->unseen_failure()->take(queue->group().error())); }));
  }
}

}  // namespace colligo::adapter
