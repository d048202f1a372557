#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "comm/completion.hpp"

namespace colligo::comm {

/// Gives a group's collectives their turns, one at a time and in order. Thread-safe.
///
/// A turn is taken by whichever thread gets to it first: a blocking caller who finds the queue empty, a waiter, or
/// the worker, which starts with the first asynchronous call.
class Queue : public Executor, public std::enable_shared_from_this<Queue> {
 public:
  using Executor::Executor;

  /// Runs `body` on this thread and returns true, if it would be next. Allocates and locks nothing.
  template <class Body>
  bool try_run(Body body) {
    if (awaited_ || !claim()) return false;
    const RunGuard guard{*this};
    if (awaited_) return false;
    body();
    return true;
  }

  /// Queues `body`, whose outcome goes to `completion`.
  void push(std::function<void()> body, std::shared_ptr<Completion> completion);

  bool drive(Completion& completion, std::optional<Deadline> deadline) override;
  void run_in_background() override {}

  /// Whether this thread is in the middle of a turn, where it would wait for itself.
  bool inside_collective() const { return runner_.load(std::memory_order_relaxed) == std::this_thread::get_id(); }

  /// For a thread in its turn, before it has another close and destroy the queue.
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
    if (awaited_) return hand_on(true);
    runner_.exchange({});
    if (awaited_) hand_on(false);
  }
  void hand_on(bool still_held);
  bool available() const { return !tasks_.empty() && runner_.load() == std::thread::id(); }
  bool run_next(const Completion* awaited = nullptr);
  void serve();

  std::mutex mutex_;
  std::condition_variable wanted_;  // The worker waits here for `available`.
  std::deque<Task> tasks_;
  // These two are sequentially consistent, and whoever changes one then reads the other. So either a runner sees that
  // it must hand its turn on, or whoever wants the turn sees that it is free.
  std::atomic<std::thread::id> runner_{};
  std::atomic<bool> awaited_ = false;  // Whether there are jobs, or the queue is closed. Written under the mutex.
  std::exception_ptr closed_;
  EventCount idle_;  // Notified when a turn ends after `close`.
  std::thread worker_;
};

}  // namespace colligo::comm
