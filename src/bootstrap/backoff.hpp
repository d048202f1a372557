#pragma once

#include <algorithm>
#include <thread>

#include "util/deadline.hpp"

namespace colligo::bootstrap {

/// Sleeps between polls of something that cannot notify. Each pause is an eighth of the time waited so far, within
/// bounds, so that a short wait ends promptly and a long one costs almost nothing.
class Backoff {
 public:
  explicit Backoff(Duration longest = std::chrono::milliseconds(20)) : longest_(longest) {}

  Duration next() const {
    return std::clamp<Duration>((Clock::now() - start_) / 8, std::chrono::microseconds(500), longest_);
  }
  void pause(const Deadline& deadline) const { std::this_thread::sleep_for(std::min(next(), deadline.left())); }

 private:
  Duration longest_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace colligo::bootstrap
