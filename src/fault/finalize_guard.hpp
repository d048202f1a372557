#pragma once

#include <memory>

#include "fault/heartbeat.hpp"
#include "fault/local_liveness.hpp"

namespace colligo::context {

/// Where Colligo has started MPI, an exiting process lives on until all others exit too. Its peers must not take it
/// for present meanwhile, and it must not wait for one that has died. While this exists it sees to both for one job.
class Departure {
 public:
  /// `heartbeat` is null for a job on one host. Both outlive this.
  Departure(const host::Roster& roster, net::Heartbeat* heartbeat);
  ~Departure();
  Departure(const Departure&) = delete;

 private:
  static void announce_all();
  void report_deaths() const;

  const host::Roster& roster_;
  net::Heartbeat* heartbeat_;
};

}  // namespace colligo::context
