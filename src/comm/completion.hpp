#pragma once

#include <atomic>
#include <colligo/call.hpp>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "comm/callbacks.hpp"
#include "device/stream_dependency.hpp"
#include "fault/comm_state.hpp"
#include "util/exceptions.hpp"
#include "util/process.hpp"
#include "util/wait.hpp"

namespace colligo::comm {

class Completion;

/// Whatever carries a call out. A thread that waits for the call lends it a hand, which saves a hand-off.
class Executor {
 public:
  explicit Executor(std::shared_ptr<fault::CommState> comm_state) : comm_state_(std::move(comm_state)) {}
  virtual ~Executor() = default;

  /// Waits until `completion` is done, or returns false at the deadline. Throws Aborted if interrupted.
  virtual bool drive(Completion& completion, std::optional<Deadline> deadline) = 0;

  /// The same, without helping.
  bool watch(Completion& completion, std::optional<Deadline> deadline) const;

 protected:
  fault::CommState& comm_state() const { return *comm_state_; }
  /// The link's pace, unless the deadline is too near for it.
  SpinPolicy spin_policy(std::optional<Deadline> deadline) const;
  Duration time_left(std::optional<Deadline> deadline) const;
  /// A shutdown cannot be left halfway, so an interrupt aborts the calls that it is waiting for.
  Duration time_left_to_close() const;

 private:
  std::shared_ptr<fault::CommState> comm_state_;
};

/// The outcome of an asynchronous call or of a callback: what a `Work` refers to. Thread-safe.
class Completion {
 public:
  Completion(std::weak_ptr<Executor> executor, std::shared_ptr<Callbacks> callbacks,
             std::shared_ptr<const void> owner = {})
      : executor_(std::move(executor)), callbacks_(std::move(callbacks)), owner_(std::move(owner)) {}

  /// A completion for a callback on this one.
  std::shared_ptr<Completion> successor() const;

  /// Called once. Hands back the owner, whose release may block or make calls, to be dropped where that is safe.
  std::shared_ptr<const void> finish(std::exception_ptr error, Received received = {});

  /// Pairs with the store in `finish`.
  bool done() const { return done_.load(std::memory_order_acquire); }
  const std::exception_ptr& error() const { return error_; }
  Received received() const { return received_; }

  /// For a call on device memory. Set before the call is queued.
  void set_dependency(std::shared_ptr<device::StreamDependency> dependency) { dependency_ = std::move(dependency); }
  /// Once done: makes the later work of the caller's stream follow the result.
  void join() const {
    if (dependency_ && !fork_guard_.forked()) dependency_->join();
  }

  /// Notified when the completion is done.
  EventCount& wakeup() { return wakeup_; }

  /// Returns `done()`.
  bool wait(std::optional<Deadline> deadline);

  /// Runs `callback`, which must not throw, when done.
  void subscribe(std::function<void()> callback);

 private:
  void check_not_forked() const;

  ForkGuard fork_guard_;
  std::weak_ptr<Executor> executor_;
  bool helpable_ = true;  // A callback is not: its waiter only borrows the executor's patience.
  std::shared_ptr<Callbacks> callbacks_;
  std::shared_ptr<const void> owner_;
  std::shared_ptr<device::StreamDependency> dependency_;
  std::exception_ptr error_;
  Received received_;
  std::atomic<bool> done_ = false;
  EventCount wakeup_;
  std::mutex mutex_;
  std::vector<Callbacks::Task> subscribers_;
};

}  // namespace colligo::comm
