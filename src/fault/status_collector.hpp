#pragma once

#include "fault/peer_table.hpp"
#include "fault/status.hpp"

namespace colligo::context {

/// Asks all of a job's ranks where they are, in steps that never wait. One thread at a time.
class Census {
 public:
  explicit Census(std::shared_ptr<const host::Job> job);

  /// The result, once there is one. It marks no stragglers.
  std::optional<JobStatus> advance();

  /// Whether whoever wanted it has stopped asking.
  bool abandoned() const { return patience_.passed(); }

 private:
  std::shared_ptr<const host::Job> job_;
  net::Canvass canvass_;
  JobStatus ranks_;
  Deadline patience_{Duration::zero()};
};

}  // namespace colligo::context
