#pragma once

#include "fault/peer_table.hpp"
#include "util/deadline.hpp"

namespace colligo::fault {

/// An `RpcFanout` to ranks of a job, which does not count the network's delay as a rank's silence. Behind a full queue,
/// one round trip can take seconds, and a request needs several.
class PeerQuery {
 public:
  /// Must not outlive `job`.
  PeerQuery(const PeerTable& job, std::string question) : job_(job), fanout_(job.fanout(std::move(question))) {}

  void ask(int rank) { fanout_.ask(rank); }
  void forget(int rank);
  std::vector<control::RpcFanout::Answer> advance(Duration limit);

  /// For each rank that has not answered, how long it has been tried beyond its `allowance`. Zero only if it has not
  /// been tried yet.
  std::map<int, Duration> silences() const;
  /// How long the network may need for the outstanding request to `rank`.
  Duration allowance(int rank) const;

 private:
  /// The mean round trip to a rank's host, over the time for which the rank has been `silent`.
  struct Delay {
    Duration silent{};
    Duration mean{};
  };

  void measure();

  static constexpr Duration measure_every = std::chrono::milliseconds(200);

  const PeerTable& job_;
  control::RpcFanout fanout_;
  std::map<int, Delay> delays_;
  Deadline next_measurement_{measure_every};
};

}  // namespace colligo::fault
