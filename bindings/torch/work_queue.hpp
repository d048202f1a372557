// Orders a group's collectives, and runs the asynchronous ones on worker threads. One job runs at a time; the thread
// that runs it holds the "turn", and `pass_turn` lets the next job start.
//
// The library's own queue is not enough. One torch collective may be several library calls with copies between them,
// and its future's callbacks may make collectives (PowerSGD's do) while the main thread makes its next one. If those
// raced, ranks would match them in different orders. So a job keeps the turn during the callbacks that were attached
// before the next collective was made, and collectives from those callbacks run at once. This gives the order of
// ProcessGroupNCCL, which runs callbacks as they are attached. Later callbacks run after the turn has been passed on,
// and may wait for any queued job.
#pragma once

#include <ATen/Parallel.h>
#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <colligo/group.hpp>
#include <condition_variable>
#include <deque>
#include <functional>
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

  /// Whether this thread is a worker or is running a job, so that other threads may be waiting for it.
  static bool in_worker_or_callback() { return worker_depth > 0; }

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
  /// holds the turn also runs at once.
  void submit(const c10::intrusive_ptr<Job>& job, bool caller_waits) {
    if (forked()) return job->carry_out(group_);  // The library throws the error for a forked child.
    if (has_turn()) return job->carry_out(group_);
    std::unique_lock lock(mutex_);
    if (Job* previous = jobs_.empty() ? current_ : jobs_.back().get()) {
      previous->mark_callbacks([this](Future&) { pass_turn(); });
    }
    if (closed_) {
      lock.unlock();
      return job->carry_out(group_);  // The library throws the error for a group that has been shut down.
    }
    jobs_.push_back(job);
    if (caller_waits && is_next(*job)) return run_next(lock);
    wake_workers();
  }

  /// Called by a thread that waits for `job`. Passes on the turn if this thread holds it. If `may_take_over` and `job`
  /// is next, runs it here, which saves two thread wake-ups.
  void help(const Job& job, bool may_take_over) {
    if (forked()) throw backend_error("colligo: a forked child cannot use its parent's group");
    if (in_signal_handler()) throw backend_error("colligo: a collective cannot be awaited inside another");
    pass_turn();
    std::unique_lock lock(mutex_);
    if (may_take_over && is_next(job)) run_next(lock);
  }

  /// Runs `task` on a worker, concurrently with the collectives.
  void post(std::function<void()> task) {
    std::unique_lock lock(mutex_);
    if (closed_) {
      lock.unlock();
      return task();
    }
    tasks_.push_back(std::move(task));
    wake_workers();
  }

  /// Finishes what is queued, callbacks included, and leaves the group. Ctrl-C aborts it instead.
  void close() {
    if (forked()) return;
    if (in_signal_handler()) return group_.abort("shut down in the middle of a call");
    const GilRelease blocking;
    pass_turn();
    drain();
    group_.shutdown();  // This ends pending messages, which may `post` more tasks.
    drain();

    std::unique_lock lock(mutex_);
    closed_ = true;
    unseen_failure_->take();
    std::vector<std::thread> workers = std::exchange(workers_, {});
    lock.unlock();
    wanted_.notify_all();
    for (std::thread& worker : workers) worker.get_id() == std::this_thread::get_id() ? worker.detach() : worker.join();
    interpreter.rethrow_interrupt();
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
  /// The limit on workers. A blocked callback occupies its worker, so another is started to keep the queue moving.
  static constexpr std::size_t max_workers = 32;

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
  static inline thread_local const WorkQueue* current_queue = nullptr;
  static inline thread_local int worker_depth = 0;

  bool in_signal_handler() const { return calling == &group_; }

  // Relaxed, because only this thread ever stores this thread's id.
  bool has_turn() const { return holder_.load(std::memory_order_relaxed) == std::this_thread::get_id(); }

  // `runnable`, `is_next` and `wake_workers` need `mutex_`.
  bool runnable() const { return current_ == nullptr && !jobs_.empty(); }
  bool is_next(const Job& job) const { return runnable() && jobs_.front().get() == &job; }

  void wake_workers() {
    const std::size_t needed = tasks_.size() + (runnable() ? 1 : 0);
    if (needed == 0 || closed_) return;
    if (workers_.size() - busy_ < needed && workers_.size() < max_workers) {
      workers_.emplace_back([self = shared_from_this()] { self->serve(); });
    } else {
      wanted_.notify_one();
    }
  }

  void pass_turn(bool call_worker = true) {
    if (!has_turn()) return;
    const std::lock_guard lock(mutex_);
    holder_.store({}, std::memory_order_relaxed);
    current_ = nullptr;
    if (call_worker) wake_workers();
    idle_.notify_all();
  }

  /// Runs the first job, and returns with `lock` unlocked. A worker passes false for `call_worker`, because it takes
  /// the next job itself.
  void run_next(std::unique_lock<std::mutex>& lock, bool call_worker = true) {
    const c10::intrusive_ptr<Job> job = std::move(jobs_.front());
    jobs_.pop_front();
    current_ = job.get();
    holder_.store(std::this_thread::get_id(), std::memory_order_relaxed);
    lock.unlock();
    ++worker_depth;
    // `carry_out` throws only if a C++ callback does. The future cannot hold that error, so abort the group.
    if (failure_of([&] { job->carry_out(group_); })) group_.abort("a future's callback threw an exception");
    --worker_depth;
    pass_turn(call_worker);
  }

  void serve() {
    pthread_setname_np(pthread_self(), "colligo-torch");
    // On one host, use SCHED_BATCH, so that waking this worker does not preempt the thread that submitted the call.
    // That thread goes on computing, or waits and runs the call itself. Across hosts the delay would leave the network
    // idle, but on one host the call needs the same cores anyway.
    if (const sched_param none{}; group_.on_one_host() && sched_getscheduler(0) == SCHED_OTHER) {
      sched_setscheduler(0, SCHED_BATCH, &none);
    }
    current_queue = this;
    ++worker_depth;
    std::unique_lock lock(mutex_);
    for (;;) {
      wanted_.wait(lock, [this] { return closed_ || runnable() || !tasks_.empty(); });
      if (!runnable() && tasks_.empty()) return;
      ++busy_;
      if (runnable()) {
        run_next(lock, false);
      } else {
        std::function<void()> task = std::move(tasks_.front());
        tasks_.pop_front();
        lock.unlock();
        failure_of(std::exchange(task, nullptr));
      }
      lock.lock();
      --busy_;
      idle_.notify_all();
    }
  }

  void drain() {
    const std::size_t own = current_queue == this ? 1 : 0;
    const auto quiet = [&] {
      std::unique_lock lock(mutex_);
      return idle_.wait_for(lock, tick, [&] { return !current_ && jobs_.empty() && tasks_.empty() && busy_ <= own; });
    };
    while (!quiet()) {
      if (interpreter.interrupted()) group_.abort("interrupted");
    }
  }

  const Group group_;
  const std::shared_ptr<const AbortHooks> abort_hooks_;
  const std::shared_ptr<UnseenFailure> unseen_failure_ = std::make_shared<UnseenFailure>();
  const int generation_ = generation();
  std::atomic<std::thread::id> holder_;  ///< The thread that holds the turn, if any.

  std::mutex mutex_;
  std::condition_variable wanted_;
  std::condition_variable idle_;
  std::deque<c10::intrusive_ptr<Job>> jobs_;
  Job* current_ = nullptr;  ///< The job that holds the turn, if any.
  std::deque<std::function<void()>> tasks_;
  std::vector<std::thread> workers_;
  std::size_t busy_ = 0;
  bool closed_ = false;
};

}  // namespace colligo::adapter
