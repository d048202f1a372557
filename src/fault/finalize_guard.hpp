#pragma once

#include <memory>

#include "fault/heartbeat.hpp"
#include "fault/local_liveness.hpp"

namespace colligo::fault {

/// Handles process exit for one job when Colligo has initialised MPI. MPI_Finalize keeps an exiting process alive until
/// all others exit too. So the guard first marks this process as having left, or its peers would keep waiting for it.
/// It also tells the MPI plugin if a process has died, so that the exit does not wait for that process.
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
