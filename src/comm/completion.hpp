#pragma once

#include <atomic>
#include <colligo/call.hpp>
#include <exception>
#include <memory>
#include <optional>
#include <vector>

#include "comm/buffer_claims.hpp"
#include "comm/callbacks.hpp"
#include "comm/unseen_error.hpp"
#include "device/stream_dependency.hpp"
#include "fault/comm_state.hpp"
#include "p2p/request.hpp"
#include "util/exceptions.hpp"
#include "util/process.hpp"
#include "util/spin_lock.hpp"
#include "util/wait.hpp"

namespace colligo::comm {

class Completion;

/// The text of `error` as it may be passed on to other ranks.
std::string text_of(const std::exception_ptr& error);

/// Whatever carries calls out. A thread that waits for a call does the work itself, which saves two context switches.
class Executor {
 public:
  /// How often an executor's own thread checks for calls that were left for a waiter to run, and have not been run.
  static constexpr Duration check_interval = std::chrono::milliseconds(1);

  Executor(std::shared_ptr<fault::CommState> comm_state, std::shared_ptr<Callbacks> callbacks)
      : comm_state_(std::move(comm_state)), callbacks_(std::move(callbacks)) {}
  virtual ~Executor() = default;

  /// Waits until `completion` is done, or returns false at the deadline. Throws Aborted if interrupted.
  virtual bool wait_and_run(Completion& completion, std::optional<Deadline> deadline) = 0;
  /// The same, without helping.
  virtual bool wait_passively(Completion& completion, std::optional<Deadline> deadline);
  /// Does what can be done without waiting.
  virtual void poll() {}
  /// See `Work::cancel`.
  virtual void cancel(Completion& /*completion*/) {}
  /// Says that a result is wanted soon, though no thread is going to `wait_and_run`.
  virtual void run_in_background() = 0;
  /// The queue in which callbacks on its calls hold places, if there is one. See `Queue`.
  virtual const Queue* order() const { return nullptr; }
  virtual void reserve_place(Activation& /*callback*/, const Completion& /*call*/) {}
  virtual void release_place(const Activation& /*holder*/) {}

  /// The state that one wait keeps between its calls of `check_place`.
  struct StallState {
    /// Whether the wait still needs one of this executor's calls, and can end in no other way. Empty if it can.
    std::function<bool()> needs_a_call{};
    std::uint64_t progress = 0;
    std::optional<Stopwatch> stopwatch{};
    bool warned = false;
  };
  /// Call before each sleep. If a callback's place blocks the queue, starts that callback, or gives up the place if it
  /// is this thread's own. Warns if the queue stays blocked, and fails the group at its timeout.
  virtual void check_place(StallState& /*stall*/) {}

  fault::CommState& comm_state() const { return *comm_state_; }
  const std::shared_ptr<Callbacks>& callbacks() const { return callbacks_; }
  /// The group's policy, unless the deadline is too near for it.
  SpinPolicy spin_policy(std::optional<Deadline> deadline) const;
  /// Until the deadline. Throws Aborted if interrupted.
  Duration time_left(std::optional<Deadline> deadline) const;

 protected:
  /// A shutdown cannot be left halfway, so an interrupt aborts the calls that it is waiting for.
  Duration time_left_to_close() const;

 private:
  std::shared_ptr<fault::CommState> comm_state_;
  std::shared_ptr<Callbacks> callbacks_;
};

/// The outcome of an asynchronous call or of a callback: what a `Work` refers to. Thread-safe.
class Completion {
 public:
  explicit Completion(std::weak_ptr<Executor> executor, std::shared_ptr<const void> owner = {})
      : executor_(std::move(executor)), owner_(std::move(owner)) {}

  /// A completion for a callback on `predecessor`.
  static std::shared_ptr<Completion> successor_of(const std::shared_ptr<Completion>& predecessor);
  bool is_callback() const { return !waiter_may_run_it_; }
  /// For a callback's completion: the call at the start of its chain of `then`s. Null once that call is done.
  std::shared_ptr<Completion> pending_origin() const;

  /// Makes it `done`, and wakes its waiters. Called once; it never blocks.
  [[gnu::noinline]] void publish(std::exception_ptr error, Received received);
  /// Follows `publish`. Hands back the owner, whose release may block or make calls, to be dropped where that is safe.
  std::shared_ptr<const void> start_callbacks();
  /// `publish` and `start_callbacks`.
  std::shared_ptr<const void> finish(std::exception_ptr error, Received received = {}) {
    publish(std::move(error), received);
    return start_callbacks();
  }

  // A message's completion has two holders, its `Work`s and the engine. Counting them in `state_` lets one atomic
  // instruction both complete the message and give up the engine's hold.
  /// Each holder calls this once. Returns true for the second.
  bool let_go() {
    return (state_.load(std::memory_order_acquire) & has_one_holder) != 0 ||
           (state_.fetch_or(has_one_holder) & has_one_holder) != 0;
  }
  /// A successful `finish` and then `let_go`, in the usual case: no owner, no callback, and a `Work` that still exists.
  bool try_publish_and_let_go(Received received) {
    received_ = received;
    unsigned usual = 0;
    if (owner_.use_count() > 0 || !state_.compare_exchange_strong(usual, is_done | has_one_holder)) return false;
    any_done.notify_without_fence();
    return true;
  }

  /// Pairs with the change of `state_` in `publish`.
  bool done() const { return (state_.load(std::memory_order_acquire) & is_done) != 0; }
  /// An error that nobody retrieves is printed.
  const std::exception_ptr& error() const {
    if (unseen_) unseen_->see();
    return error_;
  }
  /// For a call whose caller has raised its error already. Set before the call is queued.
  void never_print_error() { prints_error_ = false; }
  Received received() const { return received_; }

  /// A message's request, which lives as long as this does. Null for any other call.
  p2p::Request* request() const { return request_; }
  void set_request(p2p::Request& request) { request_ = &request; }

  /// The memory of a collective. Acquired before the call is queued, and released just before it is done.
  CallClaims& claims() { return claims_; }

  /// For a call on device memory. Set before the call is queued.
  void set_dependency(std::shared_ptr<device::StreamDependency> dependency) { dependency_ = std::move(dependency); }
  /// Once done: makes the later work of the caller's stream follow the result.
  void join() const {
    if (dependency_ && !fork_guard_.forked()) dependency_->join();
  }

  /// Notified when this completion is done, and when any in the process is.
  EventCount& wakeup() { return wakeup_; }
  static inline EventCount any_done;

  /// Null once the group is gone. Throws in a forked child.
  std::shared_ptr<Executor> executor() const;
  /// Has the executor do what it can without waiting, and returns `done()`.
  bool test() const;
  /// Returns `done()`.
  bool wait(std::optional<Deadline> deadline);

  /// See `Waiter`. With `restart`, the next wait does not continue this one's timeout.
  void add_waiter() { waiters_.fetch_add(1, std::memory_order_relaxed); }
  void remove_waiter(bool restart) {
    if (restart) restarts_.fetch_add(1, std::memory_order_relaxed);
    waiters_.fetch_sub(1, std::memory_order_relaxed);
  }
  p2p::Request::Interest interest() const {
    return {.waiters = waiters_.load(std::memory_order_relaxed),
            .restarts = restarts_.load(std::memory_order_relaxed),
            .has_callback = (state_.load(std::memory_order_relaxed) & has_subscribers) != 0,
            .can_cancel = true};
  }

  /// Runs `callback`, which must not throw, when done. Unless `ordered`, it has no place among the group's calls or its
  /// other callbacks.
  void subscribe(std::function<void()> callback, bool ordered);

 private:
  static constexpr unsigned is_done = 1;
  static constexpr unsigned has_subscribers = 2;
  static constexpr unsigned has_one_holder = 4;

  ForkGuard fork_guard_;
  bool waiter_may_run_it_ = true;  // A callback is not: its waiter only uses the executor to notice interrupts.
  bool prints_error_ = true;
  std::atomic<unsigned> state_ = 0;
  EventCount wakeup_;
  std::atomic<std::uint16_t> waiters_ = 0;  // These two guard no data.
  std::atomic<std::uint16_t> restarts_ = 0;
  std::weak_ptr<Completion> predecessor_;
  std::weak_ptr<Executor> executor_;
  std::shared_ptr<const void> owner_;
  std::shared_ptr<device::StreamDependency> dependency_;
  p2p::Request* request_ = nullptr;
  CallClaims claims_;
  std::exception_ptr error_;
  std::optional<UnseenError> unseen_;
  Received received_;

  SpinLock lock_;  // Guards the rest.
  std::vector<Callbacks::Task> subscribers_;
  std::shared_ptr<Callbacks> callbacks_;  // Where they run. Null if the group was gone when they subscribed.
};

}  // namespace colligo::comm
