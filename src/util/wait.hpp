// The one wait loop: spin, then yield, then sleep.
#pragma once

#include <sched.h>

#include <atomic>
#include <cstdint>

#include "util/deadline.hpp"

namespace colligo {

/// The longest that a waiter sleeps before it checks for what no `notify` reports: a dead peer, a deadline, an
/// interrupt.
inline constexpr Duration tick = std::chrono::milliseconds(20);

/// A futex-based event count. It wakes sleeping threads of this process or, if placed in shared memory, of any process.
/// Zeroed memory is a valid `EventCount`. `notify` makes no system call unless a waiter has called `arm`.
class EventCount {
 public:
  /// Wakes all sleepers. Call it after changing the state that they wait for.
  void notify() {
    // Pairs with the fence in `arm`: either the waiter sees our change, or we see its flag.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    notify_without_fence();
  }

  /// The same without the fence, for a change that a sequentially consistent read-modify-write or a lock has ordered.
  void notify_without_fence() {
    if ((word_.load(std::memory_order_seq_cst) & armed) != 0) wake();
  }

  /// Registers the caller as a sleeper, and returns a ticket for `sleep`. The caller must check its condition again
  /// between `arm` and `sleep`, or it may miss a wake-up.
  std::uint32_t arm();

  /// Sleeps until notified, for at most `limit`. Returns at once if `notify` was called since `arm` returned `ticket`.
  void sleep(std::uint32_t ticket, Duration limit);

 private:
  void wake();

  // Set while there may be sleepers. The higher bits of `word_` count the notifications that found it set.
  static constexpr std::uint32_t armed = 1;
  std::atomic<std::uint32_t> word_{0};
};

/// How long a waiter spins, and then how long it yields, before it sleeps.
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

/// Waits until `ready()`, and returns false on timeout. Before each sleep it calls `time_left()`, which returns the
/// remaining time and may throw. `wakeup` is an `EventCount`, or any type with the same `arm` and `sleep`.
template <class AnyEventCount, class Ready, class TimeLeft>
bool wait_until(AnyEventCount& wakeup, SpinPolicy spin_policy, Ready&& ready, TimeLeft&& time_left) {
  const auto burst = [&] {
    constexpr int polls = 32;  // Enough that the wait for a prompt peer ends without reading the clock.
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
