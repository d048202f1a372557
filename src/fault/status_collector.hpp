#pragma once

#include "fault/peer_table.hpp"
#include "fault/status.hpp"

namespace colligo::fault {

/// Asks all of a job's ranks where they are, in steps that never wait. One thread at a time.
class StatusCollector {
 public:
  explicit StatusCollector(std::shared_ptr<const PeerTable> job);

  /// The result, once there is one. It marks no stragglers.
  std::optional<JobStatus> advance();

  /// Whether whoever wanted it has stopped asking.
  bool abandoned() const { return expiry_.passed(); }

 private:
  std::shared_ptr<const PeerTable> job_;
  control::RpcFanout fanout_;
  JobStatus ranks_;
  Deadline expiry_{Duration::zero()};
};

}  // namespace colligo::fault
