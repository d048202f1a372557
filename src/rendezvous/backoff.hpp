#pragma once

#include <algorithm>
#include <thread>

#include "base/deadline.hpp"

namespace colligo::rendezvous {

/// Pauses between looks at something that cannot signal. Each is an eighth of the time waited so far, within bounds,
/// so that a short wait ends promptly and a long one costs almost nothing.
class Backoff {
 public:
  void pause(const Deadline& deadline) const {
    using namespace std::chrono_literals;
    std::this_thread::sleep_for(
        std::min(std::clamp<Duration>((Clock::now() - start_) / 8, 500us, 20ms), deadline.left()));
  }

 private:
  Clock::time_point start_ = Clock::now();
};

}  // namespace colligo::rendezvous
