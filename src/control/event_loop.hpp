// The process's one event loop, which runs on the *control thread*. That thread exists while any `Strand` does, and a
// forked child starts its own. Actions must not block, because each delays all others.
#pragma once

#include <poll.h>

#include <functional>
#include <memory>

#include "util/deadline.hpp"

namespace colligo::control {

/// The lock of one object that uses the event loop. The actions of its `Event`s run under this lock, and other threads
/// take it to use the object.
class Strand {
 public:
  Strand();

  void lock();
  void unlock();

  /// Releases the lock, which the caller holds, until `done()` or the deadline. Returns `done()`, which is evaluated
  /// under the lock, and again after each action.
  bool wait(const Deadline& deadline, const std::function<bool()>& done);

  /// Waits for the action that is running, and lets no other start. The owner's destructor must call this first.
  void stop();

 private:
  friend class Event;
  struct Loop;
  struct State;

  std::shared_ptr<Loop> loop_;
  std::shared_ptr<State> state_;
};

/// Runs an action on the control thread when a descriptor is ready, a timer expires or another thread asks. The action
/// must tolerate a spurious call, and may destroy its own event. Except for `notify`, use and destroy an event only
/// under its strand's lock or after `Strand::stop`.
class Event {
 public:
  Event() = default;
  Event(Strand& strand, std::function<void()> action);
  Event(Event&&) noexcept = default;
  Event& operator=(Event other) noexcept {
    state_.swap(other.state_);
    return *this;
  }
  ~Event();

  explicit operator bool() const { return state_ != nullptr; }

  /// Runs the action whenever the descriptor is ready for one of the events, POLLIN and POLLOUT, until the next `watch`
  /// or `unwatch`. The descriptor must stay open for that long, and no other event may watch it.
  void watch(pollfd interest);
  void watch(int fd, short events) { watch({fd, events, 0}); }
  void unwatch();
  /// Runs the action once, after `delay`. Replaces the previous `schedule`.
  void schedule(Duration delay);
  /// Runs the action soon. Any thread may call this, whatever locks it holds.
  void notify() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace colligo::control
