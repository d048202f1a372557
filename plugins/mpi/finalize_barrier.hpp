// MPICH before 4.2 can hang in MPI_Finalize over UCX. A process there flushes its connections, which over TCP takes an
// answer from each peer that it has sent to, and then waits at the launcher's barrier, where it answers nobody. So one
// that comes a moment late spins for ever.
//
// That cannot happen if every process has sent to every other, and none answers before it has begun its own flush: an
// answer then follows the answerer's own question on the wire, and nobody has all answers before giving all.
#pragma once

#include <optional>

#include "mpi/libraries.hpp"

namespace colligo::plugin {

/// The launcher's barrier, at which processes wait for each other without a call into MPI.
class FinalizeBarrier {
 public:
  /// Nothing if this MPI finalises safely by itself, or does not talk to its launcher in version 1 of PMI.
  static std::optional<FinalizeBarrier> needed_by(const MpiLibrary& library);

  /// For all processes of MPI_COMM_WORLD, after their last call into MPI. Returns early if the launcher has gone.
  void wait_for_all() const;

 private:
  explicit FinalizeBarrier(int launcher) : launcher_(launcher) {}

  int launcher_;  // MPI's socket.
};

}  // namespace colligo::plugin
