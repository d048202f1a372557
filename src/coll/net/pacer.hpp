#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "util/deadline.hpp"

namespace colligo::coll {

/// Measures the rate at which a rank receives in long calls, and derives how to keep its link full.
///
/// Where every host sends to every other, a link is full only while the hosts keep in step. One that runs ahead sends
/// to a host that still receives from another, and the link of a third falls idle. So a rank starts a round only when
/// what it waits for fits a *window* of a few milliseconds of traffic, and a round's message is a fraction of that. On
/// a fast link neither limits anything.
class Pacer {
 public:
  /// A shorter call says more of the latency than of the rate, and is not paced.
  static constexpr std::size_t least_paced = 1 << 20;

  explicit Pacer(Duration slack = std::chrono::milliseconds(3)) : slack_(slack) {}

  /// For a call that has received `bytes` in `time` so far. The window covers the `round_trip`, so that it never holds
  /// down the rate from which it is derived. In the first call it doubles with each round trip, as in TCP's slow start.
  std::size_t window(std::size_t bytes, Duration time, Duration round_trip) const {
    return static_cast<std::size_t>(std::max(rate_, rate_of(bytes, time)) * seconds(slack_ + round_trip));
  }

  /// Notes a finished call. Disturbances only ever slow a call, so the rate rises at once and falls slowly.
  void record(std::size_t bytes, Duration time) { rate_ = std::max(rate_of(bytes, time), 0.9 * rate_); }

  /// The ranks must agree on the length of messages, so each casts a vote, and the votes are joined by OR. A vote has a
  /// bit for each doubling of `shortest_message` that takes less than a millisecond, and all bits if the rate is
  /// unknown.
  std::uint8_t vote() const {
    const auto doubled = static_cast<std::size_t>(rate_ / 1000) / (2 * shortest_message);
    return rate_ == 0 || doubled > UINT8_MAX ? UINT8_MAX : (1U << std::bit_width(doubled)) - 1;
  }
  static std::size_t longest_message(std::uint8_t votes) { return shortest_message << std::bit_width(votes); }

 private:
  static constexpr std::size_t shortest_message = 32 << 10;

  double rate_of(std::size_t bytes, Duration time) const {
    return static_cast<double>(bytes) / seconds(std::max({time, slack_, Duration(1)}));
  }

  Duration slack_;
  double rate_ = 0;  // In bytes a second, or 0 before the first long call.
};

}  // namespace colligo::coll
