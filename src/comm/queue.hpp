#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "comm/completion.hpp"
#include "util/on_demand_thread.hpp"

namespace colligo::comm {

/// Runs a group's collectives one at a time, in the order in which they were made. Thread-safe.
///
/// The thread that runs one is the runner. It is whichever gets there first: a blocking caller that finds the queue
/// empty, a thread that waits for a queued call, or the queue's worker thread.
class Queue : public Executor, public std::enable_shared_from_this<Queue> {
 public:
  using Executor::Executor;

  /// Runs `body` on this thread and returns true, if no other call is queued or running. Allocates and locks nothing.
  template <class Body>
  bool try_run(Body body) {
    if (contended_ || !claim()) return false;
    const RunGuard guard{*this};
    if (contended_) return false;
    body();
    return true;
  }

  /// Queues `body`, whose outcome goes to `completion`. Waking the worker takes longer than a `brief` call does, so
  /// such a call is left for its waiter to run, or for the worker's next check, at most a `check_interval` later.
  void push(std::function<void()> body, std::shared_ptr<Completion> completion, bool brief = false);

  bool wait_and_run(Completion& completion, std::optional<Deadline> deadline) override;
  void poll() override { run_in_background(); }  // Running a collective may block.
  void run_in_background() override;

  /// Whether this thread is the runner, which would wait for itself if it waited for another call.
  bool inside_collective() const { return runner_.load(std::memory_order_relaxed) == std::this_thread::get_id(); }

  /// For the runner, before it has another thread close and destroy the queue.
  void expect_close();

  /// Fails later calls with `error`, finishes the earlier ones, and ends the worker.
  void close(const std::exception_ptr& error);

 private:
  struct Task {
    std::function<void()> body;
    std::shared_ptr<Completion> completion;
  };

  struct RunGuard {
    Queue& queue;
    ~RunGuard() { queue.release(); }
  };

  bool claim() {
    std::thread::id nobody;
    return runner_.compare_exchange_strong(nobody, std::this_thread::get_id());
  }
  void release() {
    if (contended_) return wake_next(true);
    runner_.exchange({});
    if (contended_) wake_next(false);
  }
  void wake_next(bool still_runner);
  bool available() const { return !tasks_.empty() && runner_.load() == std::thread::id(); }
  bool run_next(const Completion* awaited = nullptr);
  void serve();

  std::mutex mutex_;
  std::condition_variable wanted_;  // The worker waits here for `available`.
  std::deque<Task> tasks_;
  // These two are sequentially consistent, and whoever changes one then reads the other. So either the runner sees that
  // it must wake another thread, or that thread sees that there is no runner.
  std::atomic<std::thread::id> runner_{};
  std::atomic<bool> contended_ = false;  // Whether there are tasks, or the queue is closed. Written under the mutex.
  std::exception_ptr closed_;
  EventCount idle_;  // Notified when a call ends after `close`.
  OnDemandThread worker_;
  bool checking_ = false;     // Whether the worker wakes by itself once a `check_interval`.
  bool brief_calls_ = false;  // Whether any came since its last check.
};

}  // namespace colligo::comm
