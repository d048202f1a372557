// MPI as a job's rendezvous point. It is loaded and initialised on first need, unless the program has done so.
#pragma once

#include <atomic>
#include <colligo/common.hpp>
#include <optional>
#include <string>

#include "util/settings.hpp"

namespace colligo::bootstrap {

/// A place in MPI_COMM_WORLD.
struct MpiWorld {
  int rank = 0;
  int size = 1;
};

/// Nothing if MPI is not installed, or if the program has not initialised it and no MPI launcher started this process.
/// Initialising waits for all of the launcher's processes, and throws Timeout if some never do the same. Throws
/// InvalidArgument if the program chose too low a thread level, or has finalised MPI.
std::optional<MpiWorld> mpi_world(Duration timeout = settings::default_timeout());

/// Called by all of MPI_COMM_WORLD; returns what its rank 0 passed. Throws as `mpi_world`, or if that gives nothing.
std::string mpi_broadcast(std::string from_rank_0, Duration timeout);

/// If Colligo has initialised MPI it finalises it at exit, which waits for all processes. `hook` runs just before.
void before_mpi_holds_exit(void (*hook)());

/// Says that a process of the job has died, so that finalising is left out.
void mpi_lost_a_process();

/// What the last two tell the plugin, which may be loaded later. Neither value guards other data.
struct MpiExit {
  std::atomic<void (*)()> hook = nullptr;
  std::atomic<bool> lost_a_process = false;
};

/// The plugin's side of the above.
class MpiRendezvous {
 public:
  virtual std::optional<MpiWorld> world(Duration timeout) = 0;
  virtual std::string broadcast(std::string from_rank_0, Duration timeout) = 0;
  virtual void heed(const MpiExit& exit) = 0;

 protected:
  ~MpiRendezvous() = default;
};

/// Throws InvalidArgument if no MPI is installed. Does not load one.
MpiRendezvous& mpi_plugin();

}  // namespace colligo::bootstrap
