#pragma once

#include <algorithm>
#include <chrono>
#include <colligo/common.hpp>

namespace colligo {

using Clock = std::chrono::steady_clock;

/// A moment by which something must have happened.
class Deadline {
 public:
  /// Timeouts beyond a century count as a century, so that no arithmetic on them overflows.
  explicit Deadline(Duration timeout)
      : at_(Clock::now() + std::clamp<Duration>(timeout, Duration::zero(), std::chrono::years(100))) {}

  Clock::time_point at() const { return at_; }
  Duration left() const { return std::max<Duration>(at_ - Clock::now(), Duration::zero()); }
  bool passed() const { return Clock::now() >= at_; }

 private:
  Clock::time_point at_;
};

inline double seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

}  // namespace colligo
