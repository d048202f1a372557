// Works around a hang in MPI_Finalize of MPICH before 4.2 over UCX. There, each process flushes its connections, which
// over TCP needs a reply from each peer that it has sent to. It then waits in the launcher's barrier, where it no
// longer replies. So a process that starts its flush a moment late spins for ever.
//
// The hang cannot happen if every process has sent to every other, and none replies before it has begun its own flush.
// Each reply then follows its sender's own flush request on the wire, so no process finishes its flush before it has
// replied to all. The goodbye messages of `MpiContext::close` ensure the first condition, and this barrier the second.
#pragma once

#include <optional>

#include "mpi/libraries.hpp"

namespace colligo::plugin {

/// The launcher's PMI barrier, entered directly, so that MPI makes no progress while processes wait in it.
class FinalizeBarrier {
 public:
  /// Returns nothing if this MPI does not have the hang, or does not use PMI-1 to talk to its launcher.
  static std::optional<FinalizeBarrier> needed_by(const MpiLibrary& library);

  /// All processes of MPI_COMM_WORLD must call this, after their last MPI call before finalising. Returns early if the
  /// launcher has gone.
  void wait_for_all() const;

 private:
  explicit FinalizeBarrier(int launcher) : launcher_(launcher) {}

  int launcher_;  // The PMI socket, which MPI owns.
};

}  // namespace colligo::plugin
