#pragma once

#include <memory>

#include "fault/heartbeat.hpp"
#include "fault/local_liveness.hpp"

namespace colligo::fault {

/// Where Colligo has started MPI, an exiting process lives on until all others exit too. Its peers must not take it
/// for present meanwhile, and it must not wait for one that has died. While this exists it sees to both for one job.
class FinalizeGuard {
 public:
  /// `heartbeat` is null for a job on one host. Both outlive this.
  FinalizeGuard(const LocalLiveness& liveness, Heartbeat* heartbeat);
  ~FinalizeGuard();
  FinalizeGuard(const FinalizeGuard&) = delete;

 private:
  static void announce_all();
  void report_deaths() const;

  const LocalLiveness& liveness_;
  Heartbeat* heartbeat_;
};

}  // namespace colligo::fault
