#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "util/on_demand_thread.hpp"

namespace colligo::comm {

/// Runs a group's callbacks away from the threads that move its data, so that one which blocks holds up no call.
///
/// They run in order, in one worker. But a callback may wait for one that it registered itself, which must then not
/// queue behind it: while its parent runs, a callback takes the next worker. Each worker is a thread, started on need.
class Callbacks : public std::enable_shared_from_this<Callbacks> {
 public:
  struct Activation;

  struct Task {
    /// Notes the callback, if any, that this thread is running.
    explicit Task(std::function<void()> work);

    std::function<void()> body;  ///< Does not throw.
    std::shared_ptr<const Activation> parent;
  };

  void post(Task task);

  /// Finishes the tasks that were posted. Later ones run on the thread that posts them.
  void close();

 private:
  struct Worker {
    std::deque<Task> tasks;
    std::condition_variable posted;
    OnDemandThread thread;
  };

  bool open(std::size_t index);
  void serve(std::size_t index);

  std::mutex mutex_;
  std::deque<Worker> workers_;
  bool closed_ = false;
};

}  // namespace colligo::comm
