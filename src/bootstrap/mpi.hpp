// Bootstrap through MPI. MPI is loaded and initialised on first need, unless the program has done so.
#pragma once

#include <atomic>
#include <colligo/common.hpp>
#include <optional>
#include <string>

#include "util/settings.hpp"

namespace colligo::bootstrap {

/// This process's rank in MPI_COMM_WORLD, and its size.
struct MpiWorld {
  int rank = 0;
  int size = 1;
};

/// Initialises MPI if need be. Returns nullopt if MPI is not installed, or if the program has not initialised it and no
/// MPI launcher started this process. Initialising waits for all of the launcher's processes, and throws Timeout if
/// some never initialise. Throws InvalidArgument if the program chose too low a thread level, or has finalised MPI.
std::optional<MpiWorld> mpi_world(Duration timeout = settings::default_timeout());

/// Collective over MPI_COMM_WORLD: returns the string that rank 0 passed. Throws as `mpi_world` does, and also where
/// `mpi_world` would return nullopt.
std::string mpi_broadcast(std::string from_rank_0, Duration timeout);

/// Registers `hook` to run at exit, just before Colligo finalises MPI, which waits for all processes. Colligo finalises
/// MPI only if it initialised it.
void before_mpi_holds_exit(void (*hook)());

/// Records that a process of the job has died, so that MPI is not finalised at exit.
void mpi_lost_a_process();

/// What `before_mpi_holds_exit` and `mpi_lost_a_process` have set, for the plugin, which may be loaded later. Neither
/// atomic guards other data.
struct MpiExit {
  std::atomic<void (*)()> hook = nullptr;
  std::atomic<bool> lost_a_process = false;
};

/// The interface through which the MPI plugin implements the functions above.
class MpiRendezvous {
 public:
  virtual std::optional<MpiWorld> world(Duration timeout) = 0;
  virtual std::string broadcast(std::string from_rank_0, Duration timeout) = 0;
  virtual void heed(const MpiExit& exit) = 0;

 protected:
  ~MpiRendezvous() = default;
};

/// Loads the MPI plugin, but not yet the MPI library. Throws InvalidArgument if no MPI is installed.
MpiRendezvous& mpi_plugin();

}  // namespace colligo::bootstrap
