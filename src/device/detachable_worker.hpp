#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <thread>

#include "util/process.hpp"

namespace colligo::device {

/// A thread for vendor functions that may never return. The caller can stop waiting, and the destructor detaches the
/// thread if it is still busy. Tasks run in order, and must own everything that they use.
class DetachableWorker {
 public:
  DetachableWorker() : thread_(start_thread("colligo-vendor", [queue = queue_] { queue->serve(); })) {}
  DetachableWorker(const DetachableWorker&) = delete;

  ~DetachableWorker() {
    std::unique_lock lock(queue_->mutex);
    queue_->closed = true;
    const bool stuck = queue_->working || !queue_->tasks.empty();
    lock.unlock();
    queue_->changed.notify_one();
    stuck ? thread_.detach() : thread_.join();
  }

  std::future<void> start(std::function<void()> body) {
    const std::lock_guard lock(queue_->mutex);
    queue_->changed.notify_one();
    return queue_->tasks.emplace_back(Task{std::move(body), {}}).outcome.get_future();
  }

 private:
  struct Task {
    std::function<void()> body;
    std::promise<void> outcome;
  };

  struct Queue {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<Task> tasks;
    bool working = false;
    bool closed = false;

    void serve() {
      std::unique_lock lock(mutex);
      for (;;) {
        changed.wait(lock, [&] { return closed || !tasks.empty(); });
        if (tasks.empty()) return;
        Task task = std::move(tasks.front());
        tasks.pop_front();
        working = true;
        lock.unlock();
        std::exception_ptr error;
        try {
          std::exchange(task.body, nullptr)();
        } catch (...) {
          error = std::current_exception();
        }
        lock.lock();
        // Cleared before the future becomes ready, so that a caller who has seen the result joins this thread, and does
        // not detach it.
        working = false;
        error ? task.outcome.set_exception(error) : task.outcome.set_value();
      }
    }
  };

  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  std::thread thread_;
};

inline bool is_ready(const std::future<void>& outcome) {
  return outcome.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace colligo::device
