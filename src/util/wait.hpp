// The one wait loop: spin, then yield, then sleep.
#pragma once

#include <sched.h>

#include <atomic>
#include <cstdint>

#include "util/deadline.hpp"

namespace colligo {

/// The longest that a waiter sleeps before it looks for what rings no bell: a death, a deadline, an interrupt.
inline constexpr Duration tick = std::chrono::milliseconds(20);

/// Wakes sleepers, in this process or, when it lies in shared memory, in any. Zeroed memory is a valid bell.
/// Ringing makes no system call unless someone sleeps.
class Bell {
 public:
  /// Call after making true what a waiter may be waiting for.
  void ring() {
    // Pairs with the fence in `arm`: either the waiter sees our change, or we see its flag.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if ((word_.load(std::memory_order_relaxed) & armed) != 0) wake();
  }

  /// Announces a sleeper, who must look at its condition once more before it passes the result to `sleep`.
  std::uint32_t arm();

  /// Returns after at most `limit`, and at once if the bell has rung since `arm`.
  void sleep(std::uint32_t ticket, Duration limit);

 private:
  void wake();

  static constexpr std::uint32_t armed = 1;  // The higher bits count the rings that found a sleeper.
  std::atomic<std::uint32_t> word_{0};
};

/// How long a waiter keeps its core before it sleeps.
struct Pace {
  Duration spin{};
  Duration yield{};
};

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("isb" ::: "memory");
#endif
}

/// Waits until `ready()`. Before each sleep it calls `patience()`, which may throw, and which returns how much
/// longer to wait. Returns false if that is no longer. `bell` is a `Bell`, or has its `arm` and `sleep`.
template <class AnyBell, class Ready, class Patience>
bool wait_until(AnyBell& bell, Pace pace, Ready&& ready, Patience&& patience) {
  const auto burst = [&] {
    constexpr int polls = 32;  // Long enough that a prompt peer costs no look at the clock.
    for (int i = 0; i < polls; ++i, relax()) {
      if (ready()) return true;
    }
    return false;
  };
  if (pace.spin > Duration::zero()) {
    if (burst()) return true;
    for (const Deadline end(pace.spin); !end.passed();) {
      if (burst()) return true;
    }
  }
  if (ready()) return true;
  for (const Deadline end(pace.yield); !end.passed();) {
    sched_yield();
    if (ready()) return true;
  }
  do {
    const auto ticket = bell.arm();
    if (ready()) break;
    const Duration left = patience();
    if (left <= Duration::zero()) return ready();
    bell.sleep(ticket, std::min(left, tick));
  } while (!ready());
  return true;
}

}  // namespace colligo
