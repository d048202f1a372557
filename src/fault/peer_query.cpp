#include "fault/peer_query.hpp"

#include "fault/round_trips.hpp"

namespace colligo::fault {
namespace {

/// A request on a new connection takes four round trips: one to connect, two for the handshake and one for the reply.
/// The rest are for lost packets.
constexpr int round_trips_allowed = 8;

}  // namespace

void PeerQuery::forget(int rank) {
  fanout_.forget(rank);
  delays_.erase(rank);
}

std::vector<control::RpcFanout::Answer> PeerQuery::advance(Duration limit) {
  std::vector<control::RpcFanout::Answer> answers = fanout_.advance(limit);
  for (const auto& answer : answers) delays_.erase(answer.rank);
  if (next_measurement_.passed()) measure();
  return answers;
}

void PeerQuery::measure() {
  next_measurement_ = Deadline(measure_every);
  std::optional<std::map<std::string, Duration>> round_trips;
  for (const auto& [rank, silence] : fanout_.silences()) {
    if (job_.is_local(rank) || silence < measure_every / 2) continue;
    if (!round_trips) round_trips = current_round_trips();
    Duration now{};
    for (const std::string& address : job_.addresses[rank]) {
      if (const auto found = round_trips->find(address); found != round_trips->end())
        now = std::max(now, found->second);
    }
    Delay& delay = delays_[rank];
    const double weight = std::max(0.0, 1 - seconds(delay.silent) / seconds(silence));
    delay = {silence, delay.mean + std::chrono::duration_cast<Duration>((now - delay.mean) * weight)};
  }
}

Duration PeerQuery::allowance(int rank) const {
  const auto delay = delays_.find(rank);
  return delay == delays_.end() ? Duration::zero() : round_trips_allowed * delay->second.mean;
}

std::map<int, Duration> PeerQuery::silences() const {
  std::map<int, Duration> all = fanout_.silences();
  for (auto& [rank, silence] : all) {
    if (silence > Duration::zero()) silence = std::max(silence - allowance(rank), Duration(1));
  }
  return all;
}

}  // namespace colligo::fault
