#pragma once

#include <algorithm>
#include <array>

#include "transport/transport.hpp"
#include "util/event_fd.hpp"

namespace colligo::transport {

/// Sleeps on the descriptor that `Transport::arm` returned. If the transport has none, it sleeps for a fixed time,
/// which backs off exponentially until `wake_up` resets it.
class Sleeper {
 public:
  /// Also wakes when the descriptor `other` is readable.
  void sleep(int armed, Duration limit, int other = -1) {
    if (armed == Transport::unsettled) return;
    if (armed == Transport::silent) limit = std::min(limit, nap_ = std::min(nap_ + nap_ / 4, longest_nap));
    std::array<pollfd, 2> watched{{{armed, POLLIN, 0}, {other, POLLIN, 0}}};
    sleep_on(watched, limit);
  }

  void wake_up() { nap_ = shortest_nap; }

 private:
  static constexpr Duration shortest_nap = std::chrono::microseconds(20);
  static constexpr Duration longest_nap = std::chrono::milliseconds(4);
  Duration nap_ = shortest_nap;
};

}  // namespace colligo::transport
