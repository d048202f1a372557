#pragma once

#include <memory>
#include <optional>
#include <span>

#include "comm/completion.hpp"

namespace colligo::comm {

/// One wait of one thread, as the diagnosis of hangs sees it. It runs the timeouts of the messages that the thread
/// waits for, and registers the thread as blocked. A wait that ends before its first sleep pays for none of that.
class Waiter {
 public:
  Waiter(const Executor& executor, std::optional<Deadline> deadline, Completion& awaited)
      : executor_(executor), deadline_(deadline), only_(&awaited), awaited_(&only_, 1) {}
  /// The wait ends when any of `awaited` is done. That is empty for a blocking message and for a shutdown.
  Waiter(const Executor& executor, std::optional<Deadline> deadline, std::span<Completion* const> awaited = {})
      : executor_(executor), deadline_(deadline), awaited_(awaited) {}
  Waiter(const Waiter&) = delete;

  /// Call before each sleep. Returns the time until the deadline. Throws Aborted if interrupted, and Timeout if this is
  /// a callback that waits for others in a deadlock.
  Duration time_left() {
    const Duration left = executor_.time_left(deadline_);
    poll();
    return left;
  }
  /// The same without the check for an interrupt.
  void poll();

 private:
  struct State;
  struct Delete {
    void operator()(State* state) const;
  };

  bool needs_only_callbacks() const;
  void look_for_deadlock(Duration lasted);

  const Executor& executor_;
  std::optional<Deadline> deadline_;
  Completion* only_ = nullptr;
  std::span<Completion* const> awaited_;
  std::unique_ptr<State, Delete> state_;  // From the first sleep on.
};

}  // namespace colligo::comm
