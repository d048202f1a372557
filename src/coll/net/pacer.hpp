#pragma once

#include <colligo/common.hpp>
#include <cstddef>
#include <cstdint>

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

  Pacer();
  /// `slack` is the traffic that the window holds beyond that of a round trip.
  explicit Pacer(Duration slack) : slack_(slack) {}

  /// For a call that has received `bytes` in `time` so far. The window covers the `round_trip`, so that it never holds
  /// down the rate from which it is derived. In the first call it doubles with each round trip, as in TCP's slow start.
  std::size_t window(std::size_t bytes, Duration time, Duration round_trip) const;

  /// Notes a finished call.
  void record(std::size_t bytes, Duration time, Duration round_trip);

  /// Whether the rate has been measured and is below 2 Gbit/s, where a chunk takes milliseconds.
  bool is_slow() const { return rate_ > 0 && rate_ < 250e6; }

  /// The ranks must agree on the length of a round's messages. So each casts a vote, the votes are joined by OR, and
  /// the rank that wants the longest messages prevails. Before the first call, a rank wants no limit.
  std::uint8_t vote() const { return vote_; }
  static std::size_t longest_message(std::uint8_t votes);

 private:
  double rate_of(std::size_t bytes, Duration time) const;

  Duration slack_;
  double rate_ = 0;  // In bytes a second, or 0 before the first long call.
  std::uint8_t vote_ = UINT8_MAX;
};

}  // namespace colligo::coll
