#pragma once

#include "util/deadline.hpp"

namespace colligo {

/// Measures elapsed time for timeouts, leaving out time in which this process did not run. Call `read` every few
/// `tick`s: a gap between two calls counts as at most `longest_gap`. A longer gap means that the process was suspended
/// or starved, and the peers that it waits for may have been too.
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
