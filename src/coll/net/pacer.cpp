#include "coll/net/pacer.hpp"

#include <algorithm>
#include <bit>

#include "util/deadline.hpp"

namespace colligo::coll {
namespace {

using namespace std::chrono_literals;

constexpr Duration default_slack = 8ms;  // Keeps the link busy while a peer is descheduled for one time slice.
constexpr Duration message_time = 2ms;
// Long enough to be striped. With 32 KiB, 12 hosts reached a tenth less of the line rate.
constexpr std::size_t shortest_message = 44 << 10;

}  // namespace

Pacer::Pacer() : Pacer(default_slack) {}

double Pacer::rate_of(std::size_t bytes, Duration time) const {
  return static_cast<double>(bytes) / seconds(std::max({time, slack_, Duration(1)}));
}

std::size_t Pacer::window(std::size_t bytes, Duration time, Duration round_trip) const {
  return static_cast<std::size_t>(std::max(rate_, rate_of(bytes, time)) * seconds(slack_ + round_trip));
}

void Pacer::record(std::size_t bytes, Duration time, Duration round_trip) {
  // Disturbances only ever slow a call, so the rate rises at once and falls slowly.
  rate_ = std::max(rate_of(bytes, time), 0.9 * rate_);
  // A vote has a bit for each doubling of the shortest message. The messages grow with the latency too, because only
  // two chunks of them are in flight.
  const double wanted = rate_ * seconds(message_time + (round_trip / 2));
  vote_ = 0;
  while (vote_ < UINT8_MAX && static_cast<double>(2 * longest_message(vote_)) <= wanted) vote_ = (2 * vote_) + 1;
}

std::size_t Pacer::longest_message(std::uint8_t votes) { return shortest_message << std::bit_width(votes); }

}  // namespace colligo::coll
