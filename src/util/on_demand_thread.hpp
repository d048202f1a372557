#pragma once

#include <chrono>
#include <thread>
#include <utility>

#include "util/process.hpp"

namespace colligo {

/// A thread that starts when there is work and ends when there has been none for a while, so that an idle group has
/// no threads. One mutex of its owner's must be held for each method.
class OnDemandThread {
 public:
  static constexpr std::chrono::seconds idle_limit{1};

  bool running() const { return running_; }

  /// Throws Error if the system refuses.
  void start(const char* name, std::function<void()> body) {
    finish_thread(thread_);
    thread_ = start_thread(name, std::move(body));
    running_ = true;
  }

  /// For the thread itself, which must then return without taking the mutex again.
  void retire() { running_ = false; }

  /// For the owner to join, without the mutex. It must not `start` afterwards.
  std::thread release() { return std::move(thread_); }

 private:
  std::thread thread_;
  bool running_ = false;
};

}  // namespace colligo
