#include "transport/tcp/balancer.hpp"

#include <algorithm>
#include <limits>

namespace colligo::transport {
namespace {

/// All histories are halved whenever one path's busy time exceeds this.
constexpr double memory_seconds = 1;
/// The kernel counts a connection's busy time in ticks of about this length.
constexpr double tick_seconds = 0.004;
/// Until some path has been busy for this long, an error of a few ticks can make equal paths look unequal.
constexpr double settling_seconds = 0.1;
constexpr std::size_t least_unit = 4 << 10;
constexpr std::size_t first_backlog = 16 << 10;

}  // namespace

void Balancer::record(int path, double bytes, double seconds) {
  History& history = histories_.at(path);
  history = {history.bytes + bytes, history.seconds + seconds};
  while (history.seconds > memory_seconds) {
    for (History& each : histories_) each = {each.bytes / 2, each.seconds / 2};
  }
}

/// Estimates each path's rate in bytes a second, from its history plus one tick at an assumed rate. Before
/// `settling_seconds` that is the best path's rate, so that paths start out equal. Afterwards it is an eighth of that,
/// so that a slow path gets a small share again once its history has faded.
std::array<double, max_paths> Balancer::rates() const {
  double best = 1;
  for (const auto [bytes, seconds] : histories_) best = std::max(best, bytes / (seconds + tick_seconds));
  const bool settled = std::ranges::max(histories_, {}, &History::seconds).seconds >= settling_seconds;
  const double assumed = settled ? best / 8 : best;
  std::array<double, max_paths> rates{};
  std::ranges::transform(histories_, rates.begin(), [&](const History& history) {
    return (history.bytes + (assumed * tick_seconds)) / (history.seconds + tick_seconds);
  });
  // Lower a rate that is below 0.3 of the fastest: such a path adds little, and delays the whole message if it gets too
  // much. Raise any other rate, so that from about 0.6 it equals the fastest. Behind other peers' traffic a short
  // stripe takes as long as a long one, so the path with the shorter stripes looks slower. Without this correction, an
  // uneven split between equal cards would persist and leave one of them partly idle.
  const double fastest = std::ranges::max(rates);
  for (double& rate : rates) rate = std::min(rate * (0.4 + (2 * rate / fastest)), fastest);
  return rates;
}

// Gives each unit of the message to the path that would deliver it first. As in TCP's slow start, a further path's
// backlog may exceed what it has lately delivered only by a little, which bounds the cost of finding that it is slow.
Stripes Balancer::split(std::size_t length, const Backlogs& backlogs) const {
  const std::array<double, max_paths> rate = rates();
  const std::size_t unit = std::clamp(length / 64, least_unit, first_backlog);
  Stripes stripes{};
  for (std::size_t at = 0; at < length; at += unit) {
    int chosen = 0;
    double earliest = std::numeric_limits<double>::infinity();
    for (int path = 0; path < max_paths; ++path) {
      const std::optional<std::size_t> before = backlogs[path];
      if (!before) continue;
      const auto backlog = static_cast<double>(*before + stripes[path] + unit);
      if (path > 0 && backlog > histories_[path].bytes + first_backlog) continue;
      if (const double arrival = backlog / rate[path]; arrival < earliest) {
        earliest = arrival;
        chosen = path;
      }
    }
    stripes[chosen] += std::min(unit, length - at);
  }
  return stripes;
}

}  // namespace colligo::transport
