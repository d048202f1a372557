#pragma once

#include <algorithm>
#include <chrono>
#include <list>
#include <thread>
#include <utility>

#include "util/process.hpp"

namespace colligo {

/// Threads that start when there is work and end when there has been none for a while, so that an idle group has none.
/// The owner must call every method but `finish` under the same mutex.
class OnDemandThreads {
 public:
  static constexpr std::chrono::seconds idle_limit{1};

  /// Throws Error if the thread cannot be created.
  void start(const char* name, std::function<void()> body) {
    finish(std::exchange(retired_, {}));
    threads_.push_back(start_thread(name, std::move(body)));
  }

  /// Called by a thread when it is idle. It must then return without taking the mutex again.
  void retire() {
    const auto own = std::ranges::find(threads_, std::this_thread::get_id(), &std::thread::get_id);
    if (own != threads_.end()) retired_.splice(retired_.end(), threads_, own);
  }

  /// Returns the threads, for the owner to `finish` after releasing the mutex. It must not call `start` afterwards.
  std::list<std::thread> release() {
    threads_.splice(threads_.end(), retired_);
    return std::exchange(threads_, {});
  }

  /// Joins the threads. One of the library's own detaches them instead, because they may be running a callback that
  /// waits for it.
  static void finish(std::list<std::thread> threads) {
    for (std::thread& thread : threads) on_library_thread() ? thread.detach() : thread.join();
  }

 private:
  std::list<std::thread> threads_;
  std::list<std::thread> retired_;
};

}  // namespace colligo
