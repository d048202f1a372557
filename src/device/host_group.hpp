#pragma once

#include <colligo/call.hpp>
#include <functional>

#include "coll/shm/collectives.hpp"
#include "fault/comm_state.hpp"

namespace colligo::device {

/// What the device routes need from their group: collectives on host memory, over any transport, and the job's shape.
struct HostGroup {
  fault::CommState& comm_state;
  std::function<void(const Call&)> run;                                     ///< As `coll::Collectives::run`.
  std::function<coll::CallSummary(const Call&, std::uint8_t flags)> agree;  ///< As `coll::Collectives::agree`.
  int local_rank = 0;                                                       ///< Among the job's ranks on this host.
  int local_size = 1;
  int job_size = 1;

  int rank() const { return comm_state.rank(); }
  int size() const { return comm_state.size(); }
};

}  // namespace colligo::device
