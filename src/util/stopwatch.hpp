#pragma once

#include "util/deadline.hpp"

namespace colligo {

/// Measures the time for which this process has been running, for a waiter who looks at it every few ticks. A longer
/// gap means that the process was suspended or starved, and so perhaps were those that it waits for.
class Stopwatch {
 public:
  Duration read() {
    const Clock::time_point now = Clock::now();
    elapsed_ += std::min<Duration>(now - last_, longest_gap);
    last_ = now;
    return elapsed_;
  }

 private:
  static constexpr Duration longest_gap = std::chrono::milliseconds(200);

  Clock::time_point last_ = Clock::now();
  Duration elapsed_{};
};

}  // namespace colligo
