// The one wait loop: spin, then yield, then sleep.
#pragma once

#include <sched.h>

#include <atomic>
#include <cstdint>

#include "util/deadline.hpp"

namespace colligo {

/// The longest that a waiter sleeps before it looks for what rings no event count: a death, a deadline, an interrupt.
inline constexpr Duration tick = std::chrono::milliseconds(20);

/// Wakes sleepers, in this process or, when it lies in shared memory, in any. Zeroed memory is a valid event count.
/// Ringing makes no system call unless someone sleeps.
class EventCount {
 public:
  /// Call after making true what a waiter may be waiting for.
  void notify() {
    // Pairs with the fence in `arm`: either the waiter sees our change, or we see its flag.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    notify_without_fence();
  }

  /// The same without the fence, for a change that a sequentially consistent read-modify-write or a lock has ordered.
  void notify_without_fence() {
    if ((word_.load(std::memory_order_seq_cst) & armed) != 0) wake();
  }

  /// Announces a sleeper, who must look at its condition once more before it passes the result to `sleep`.
  std::uint32_t arm();

  /// Returns after at most `limit`, and at once if the event count has rung since `arm`.
  void sleep(std::uint32_t ticket, Duration limit);

 private:
  void wake();

  static constexpr std::uint32_t armed = 1;  // The higher bits count the rings that found a sleeper.
  std::atomic<std::uint32_t> word_{0};
};

/// How long a waiter keeps its core before it sleeps.
struct SpinPolicy {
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

/// Waits until `ready()`. Before each sleep it calls `time_left()`, which may throw, and which returns how much
/// longer to wait. Returns false if that is no longer. `wakeup` is a `EventCount`, or has its `arm` and `sleep`.
template <class AnyEventCount, class Ready, class TimeLeft>
bool wait_until(AnyEventCount& wakeup, SpinPolicy spin_policy, Ready&& ready, TimeLeft&& time_left) {
  const auto burst = [&] {
    constexpr int polls = 32;  // Long enough that a prompt peer costs no look at the clock.
    for (int i = 0; i < polls; ++i, relax()) {
      if (ready()) return true;
    }
    return false;
  };
  if (spin_policy.spin > Duration::zero()) {
    if (burst()) return true;
    for (const Deadline end(spin_policy.spin); !end.passed();) {
      if (burst()) return true;
    }
  }
  if (ready()) return true;
  for (const Deadline end(spin_policy.yield); !end.passed();) {
    sched_yield();
    if (ready()) return true;
  }
  do {
    const auto ticket = wakeup.arm();
    if (ready()) break;
    const Duration left = time_left();
    if (left <= Duration::zero()) return ready();
    wakeup.sleep(ticket, std::min(left, tick));
  } while (!ready());
  return true;
}

}  // namespace colligo
