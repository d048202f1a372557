#pragma once

#include <chrono>
#include <thread>
#include <utility>

#include "util/process.hpp"

namespace colligo {

/// A thread that starts when there is work and ends when there has been none for a while, so that an idle group has
/// no threads. The owner must call every method under the same mutex.
class OnDemandThread {
 public:
  static constexpr std::chrono::seconds idle_limit{1};

  bool running() const { return running_; }

  /// Throws Error if the thread cannot be created.
  void start(const char* name, std::function<void()> body) {
    finish_thread(thread_);
    thread_ = start_thread(name, std::move(body));
    running_ = true;
  }

  /// Called by the thread itself when it is idle. It must then return without taking the mutex again.
  void retire() { running_ = false; }

  /// Returns the thread, for the owner to join after releasing the mutex. The owner must not call `start` afterwards.
  std::thread release() { return std::move(thread_); }

 private:
  std::thread thread_;
  bool running_ = false;
};

}  // namespace colligo
