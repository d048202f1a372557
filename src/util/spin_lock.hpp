#pragma once

#include <atomic>
#include <thread>

#include "util/wait.hpp"

namespace colligo {

/// A lock for data that is seldom contended. `unlock` is a plain store, whereas a mutex needs a second atomic
/// instruction to check for sleepers. Nothing wakes a waiter, so `lock` polls: it spins, then yields, then sleeps
/// briefly, to leave its core to the holder.
class SpinLock {
 public:
  /// Pairs with the store in `unlock`.
  bool try_lock() { return !locked_.exchange(true, std::memory_order_acquire); }
  void unlock() { locked_.store(false, std::memory_order_release); }

  void lock() {
    constexpr int spins = 64;
    constexpr int yields = 64;
    for (int attempt = 0; !try_lock(); attempt = std::min(attempt + 1, spins + yields)) {
      if (attempt < spins) {
        relax();
      } else if (attempt < spins + yields) {
        sched_yield();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      }
    }
  }

 private:
  std::atomic<bool> locked_ = false;
};

}  // namespace colligo
