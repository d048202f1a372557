#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>

#include "comm/activation.hpp"
#include "fault/status_registry.hpp"
#include "util/on_demand_threads.hpp"

namespace colligo::comm {

/// Runs a group's callbacks away from the threads that move its data. Thread-safe.
///
/// They run one at a time, in the order posted. But a callback may wait for one that it attached itself, so a callback
/// never waits for its ancestors, and gets another thread.
class Callbacks : public std::enable_shared_from_this<Callbacks> {
 public:
  struct Task {
    std::function<void()> body;  ///< Does not throw.
    /// Null for a callback that may run beside any other.
    std::shared_ptr<const Activation> activation;
    bool urgent = false;
  };

  explicit Callbacks(std::shared_ptr<fault::StatusRegistry> registry)
      : registry_(std::move(registry)),
        activity_source_(registry_->threads(), std::bind_front(&Callbacks::report, this)) {}

  void post(Task task);

  /// If `callback` has been posted, lets it start without waiting for the running callbacks. Its place in the queue
  /// blocks a call that they may be waiting for.
  void start_now(const Activation* callback);

  /// Finishes the tasks that were posted. Later ones run on the thread that posts them.
  void close();

 private:
  /// The limit on callbacks without an activation that run at once. Each takes a thread.
  static constexpr std::size_t max_concurrent = 32;

  bool may_start(const Task& task) const;
  std::pair<std::list<Task>*, std::list<Task>::iterator> next_task();
  bool wake_thread();
  void serve();
  void report(fault::ActivityReport& report);

  std::mutex mutex_;
  std::condition_variable posted_;
  std::list<Task> ordered_;                   // The tasks that have an activation...
  std::list<Task> unordered_;                 // ...and the rest.
  std::vector<const Activation*> exclusive_;  // Of the ordered callbacks that are running.
  std::size_t concurrent_ = 0;                // The unordered ones that are.
  OnDemandThreads threads_;
  int idle_threads_ = 0;
  bool closed_ = false;
  std::vector<std::thread::id> running_;  // The threads that are in a callback.

  std::shared_ptr<fault::StatusRegistry> registry_;
  fault::ActivitySource activity_source_;
};

}  // namespace colligo::comm
