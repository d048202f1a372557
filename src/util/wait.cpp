#include "util/wait.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace colligo {

std::uint32_t EventCount::arm() {
  const std::uint32_t ticket = word_.fetch_or(armed, std::memory_order_relaxed) | armed;
  std::atomic_thread_fence(std::memory_order_seq_cst);  // Pairs with the fence in `notify`.
  return ticket;
}

void EventCount::sleep(std::uint32_t ticket, Duration limit) {
  const timespec timeout{.tv_sec = limit.count() / std::nano::den, .tv_nsec = limit.count() % std::nano::den};
  syscall(SYS_futex, &word_, FUTEX_WAIT, ticket, &timeout);
}

void EventCount::wake() {
  // Adding one clears `armed` and advances the count, which invalidates every ticket from `arm`. If several threads
  // notify at once, only the one whose exchange succeeds makes the system call.
  std::uint32_t seen = word_.load(std::memory_order_relaxed);
  if ((seen & armed) != 0 && word_.compare_exchange_strong(seen, seen + 1, std::memory_order_relaxed)) {
    syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX);
  }
}

}  // namespace colligo
