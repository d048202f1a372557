// Puts torch's collectives in the group's queue, each as one task: a torch collective may be several of the library's
// calls, with copies between them.
//
// A future's callbacks may make collectives (PowerSGD's do) while the main thread makes its next one. If those raced,
// ranks would match them in different orders. So a job keeps its place during the callbacks that were attached before
// the next collective was made, and collectives from those callbacks run at once. This gives the order of
// ProcessGroupNCCL, which runs callbacks as they are attached. Later callbacks run after the job has left its place,
// and may wait for any queued job.
#pragma once

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <colligo/group.hpp>
#include <colligo/threads.hpp>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "abort_hooks.hpp"
#include "gil_release.hpp"
#include "operation.hpp"

namespace colligo::adapter {

/// Never release a tensor or run a callback under `mutex_`, because both may take the GIL.
class WorkQueue : public std::enable_shared_from_this<WorkQueue> {
 public:
  class Job : public Operation {
   public:
    using Operation::Operation;

   private:
    friend WorkQueue;
    virtual void carry_out(const Group& group) = 0;

    std::atomic<std::uint64_t> ticket_ = 0;  ///< From `Group::enqueue`. Guards no data.
  };

  static std::shared_ptr<WorkQueue> open(Group group, std::shared_ptr<const AbortHooks> abort_hooks) {
    // Initialise torch's thread pool from one new thread now. In a forked child, the first new thread to use torch
    // replaces the pool without a lock, and a second doing so concurrently ends the process. A worker and autograd's
    // thread could race in that way.
    std::thread([] { failure_of(at::init_num_threads); }).join();

    const auto release = [](const WorkQueue* queue) {
      if (!queue->forked()) delete queue;  // A forked child leaks the queue, whose threads it does not have.
    };
    std::shared_ptr<WorkQueue> queue(new WorkQueue(std::move(group), std::move(abort_hooks)), release);
    const std::lock_guard lock(registry().mutex);
    std::erase_if(registry().queues, [](const auto& entry) { return entry.expired(); });
    registry().queues.push_back(queue);
    return queue;
  }

  /// Closes every queue at exit, so that no worker outlives the process's teardown. If `reason` is not empty, aborts
  /// the groups instead of finishing their calls.
  static void close_all(const std::string& reason = {}) {
    for (auto queues = all(); !queues.empty(); queues.pop_back()) {
      if (!reason.empty()) queues.back()->group().abort(reason);
      failure_of([&] { queues.back()->close(); });
    }
  }

  /// This process's own queues, oldest first.
  static std::vector<std::shared_ptr<WorkQueue>> all() {
    std::vector<std::shared_ptr<WorkQueue>> queues;
    const std::lock_guard lock(registry().mutex);
    for (const auto& entry : registry().queues) {
      if (auto queue = entry.lock(); queue && !queue->forked()) queues.push_back(std::move(queue));
    }
    return queues;
  }

  /// Whether this thread is running a job or a message's callbacks, so that other threads may be waiting for it.
  static bool in_worker_or_callback() { return innermost != nullptr; }

  /// Returns `failure`. If the group has failed, first runs the abort hooks, because the error may end the process.
  static std::exception_ptr reported(const std::weak_ptr<WorkQueue>& where, std::exception_ptr failure) {
    const auto queue = failure ? where.lock() : nullptr;
    if (queue && !queue->forked() && queue->group_.error()) queue->abort_hooks_->run_all();
    return failure;
  }

  WorkQueue(Group group, std::shared_ptr<const AbortHooks> abort_hooks)
      : group_(std::move(group)), abort_hooks_(std::move(abort_hooks)) {}

  const Group& group() const { return group_; }
  bool forked() const { return generation() != generation_; }
  const std::shared_ptr<UnseenFailure>& unseen_failure() const { return unseen_failure_; }

  /// Throws if this thread cannot `submit`.
  void check_usable() const {
    if (in_signal_handler()) throw backend_error("colligo: a collective cannot be made inside another");
  }

  /// Queues `job`. If `caller_waits` and no job is ahead of it, runs it on this thread. A job from a callback that
  /// holds a place also runs at once.
  void submit(const c10::intrusive_ptr<Job>& job, bool caller_waits) {
    if (forked() || holds_place()) return job->carry_out(group_);  // In a forked child, the library throws.
    std::unique_lock lock(mutex_);
    const c10::intrusive_ptr<Job> previous = std::exchange(last_, job);
    if (previous) previous->mark_callbacks([this](Future&) { leave_place(); });
    lock.unlock();
    ++unfinished_;
    auto task = [self = shared_from_this(), own = job, caller = std::this_thread::get_id()]() mutable {
      const Running running(std::move(self));
      if (!helping && std::this_thread::get_id() != caller) running.queue->lower_priority();
      running.queue->run(std::move(own));
    };
    job->ticket_ = group_.enqueue(std::move(task), caller_waits);
  }

  /// Called by a thread that waits for `job`. Leaves the place that this thread holds, if any. If `may_take_over` and
  /// `job` is next, runs it here, which saves two thread wake-ups.
  void help(const Job& job, bool may_take_over) {
    if (forked()) throw backend_error("colligo: a forked child cannot use its parent's group");
    if (in_signal_handler()) throw backend_error("colligo: a collective cannot be awaited inside another");
    leave_place();
    if (!may_take_over) return;
    const auto restore = c10::make_scope_exit([outer = std::exchange(helping, true)] { helping = outer; });
    group_.run_if_next(job.ticket_);
  }

  /// Finishes what is queued, callbacks included, and leaves the group. Ctrl-C aborts it instead.
  void close() {
    if (forked()) return;
    if (in_signal_handler()) return group_.abort("shut down in the middle of a call");
    const GilRelease blocking;
    leave_place();
    // A callback that has no place may still make collectives, which the library would refuse once it shuts down.
    int own = 0;
    for (const Running* scope = innermost; scope != nullptr; scope = scope->outer)
      own += scope->queue.get() == this ? 1 : 0;
    BindingWait wait(false);
    poll_until(TimeLimit(Duration::max()), tick / 20, [&] {
      if (unfinished_ <= own) return true;
      if (interpreter.interrupted()) group_.abort("interrupted");
      return wait.poll(), false;
    });
    group_.shutdown();
    print_unseen(unseen_failure_->take());
    interpreter.rethrow_interrupt();
  }

  /// Runs `callbacks`, those of a message. `close` waits for them.
  template <class Callbacks>
  static void run_callbacks(const std::weak_ptr<WorkQueue>& where, Callbacks callbacks) {
    auto queue = where.lock();
    if (queue) ++queue->unfinished_;
    const Running running(std::move(queue));
    callbacks();
  }

  /// Marks a scope in which this thread is inside the library. The only user code that can run there is a signal
  /// handler, so `in_signal_handler` can detect a call from one.
  class InLibrary {
   public:
    explicit InLibrary(const Group& group) : outer_(std::exchange(calling, &group)) {}
    InLibrary(const InLibrary&) = delete;
    ~InLibrary() { calling = outer_; }

   private:
    const Group* outer_;
  };

 private:
  /// The scope in which a thread runs something that `unfinished_` counts.
  struct Running {
    explicit Running(std::shared_ptr<WorkQueue> in) : queue(std::move(in)), outer(std::exchange(innermost, this)) {}
    Running(const Running&) = delete;
    ~Running() {
      if (queue) --queue->unfinished_;
      queue.reset();  // This may shut the group down, which counts as being in a worker.
      innermost = outer;
    }

    std::shared_ptr<WorkQueue> queue;
    const Running* outer;
  };

  struct Registry {
    std::mutex mutex;
    std::vector<std::weak_ptr<WorkQueue>> queues;
  };

  static Registry& registry() {
    static auto* one = new Registry;  // Never destroyed, because exit handlers use it.
    return *one;
  }

  /// Counts the forks since the first call, in this process's ancestry. Cheaper than `getpid` on every call.
  static int generation() {
    static int forks = pthread_atfork(nullptr, nullptr, [] { ++forks; });
    return forks;
  }

  static inline thread_local const Group* calling = nullptr;
  static inline thread_local bool helping = false;  ///< Whether this thread is the program's, and may run a job.
  static inline thread_local const Running* innermost = nullptr;

  bool in_signal_handler() const { return calling == &group_; }

  // Relaxed, because only this thread ever stores this thread's id.
  bool holds_place() const { return holder_.load(std::memory_order_relaxed) == std::this_thread::get_id(); }

  void leave_place() {
    if (!holds_place()) return;
    holder_.store({}, std::memory_order_relaxed);
    group_.leave_place();
  }

  /// On one host, gives this worker SCHED_BATCH, so that waking it does not preempt the thread that submitted the call.
  /// That thread goes on computing, or waits and runs the call itself. Across hosts the delay would leave the network
  /// idle, but on one host the call needs the same cores anyway.
  void lower_priority() const {
    static thread_local bool done = false;
    if (std::exchange(done, true) || !group_.on_one_host()) return;
    if (const sched_param none{}; sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &none);
  }

  void run(c10::intrusive_ptr<Job> job) {
    holder_.store(std::this_thread::get_id(), std::memory_order_relaxed);
    // `carry_out` throws only if a C++ callback does. The future cannot hold that error, so abort the group.
    if (failure_of([&] { job->carry_out(group_); })) group_.abort("a future's callback threw an exception");
    if (holds_place()) holder_.store({}, std::memory_order_relaxed);
    const std::lock_guard lock(mutex_);
    if (last_ == job) last_.reset();
  }

  const Group group_;
  const std::shared_ptr<const AbortHooks> abort_hooks_;
  const std::shared_ptr<UnseenFailure> unseen_failure_ = std::make_shared<UnseenFailure>();
  const int generation_ = generation();
  std::atomic<std::thread::id> holder_;  ///< The thread that holds a job's place, if any.

  std::atomic<int> unfinished_ = 0;  ///< Jobs that are queued or running, and messages' callbacks. Guards no data.

  std::mutex mutex_;
  c10::intrusive_ptr<Job> last_;  ///< The latest job, until it has ended.
};

}  // namespace colligo::adapter
