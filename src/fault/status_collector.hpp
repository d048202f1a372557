#pragma once

#include "fault/peer_query.hpp"
#include "fault/status.hpp"

namespace colligo::fault {

/// Collects a snapshot from every rank of a job, without blocking. Used by one thread at a time.
class StatusCollector {
 public:
  explicit StatusCollector(std::shared_ptr<const PeerTable> job);

  /// Makes progress, and returns the result once it is complete. Does not set `RankStatus::straggler`.
  std::optional<JobStatus> advance();

  /// Whether `advance` has not been called for a while, which means that the client has gone.
  bool abandoned() const { return expiry_.passed(); }

 private:
  std::shared_ptr<const PeerTable> job_;
  PeerQuery fanout_;
  JobStatus ranks_;
  Deadline expiry_{Duration::zero()};
};

}  // namespace colligo::fault
