#include "coll/net/pacer.hpp"

#include <algorithm>
#include <cstdlib>

#include "util/deadline.hpp"

namespace colligo::coll {
namespace {

#define window_seconds (getenv("TAU") ? atof(getenv("TAU")) / 1000 : 0.004)
constexpr std::size_t least_timed = 1 << 20;  // A shorter call says more of the latency than of the rate.
constexpr unsigned calls_per_trial = 16;

}  // namespace

bool Pacer::paces() const {
  if (calls_ < 2) return calls_ == 1;
  return (paced_rate_ >= unpaced_rate_) != (calls_ % calls_per_trial == 0);
}

std::optional<std::size_t> Pacer::window() const {
  if (!paces()) return std::nullopt;
  return static_cast<std::size_t>(std::max(paced_rate_, unpaced_rate_) * window_seconds);
}

void Pacer::record(std::size_t bytes, Duration time) {
  if (bytes < least_timed || time <= Duration::zero()) return;
  // Disturbances only ever slow a call, so a rate rises at once and falls slowly.
  double& rate = paces() ? paced_rate_ : unpaced_rate_;
  rate = std::max(static_cast<double>(bytes) / seconds(time), 0.97 * rate);
  ++calls_;
}

}  // namespace colligo::coll
