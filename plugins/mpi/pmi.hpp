// A client of PMI-1, the protocol in which an MPI library talks to Hydra, Flux and Slurm. A process whose MPI is
// Colligo's own has no other MPI through which to learn rank 0's address, and asks the launcher in this way.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "bootstrap/mpi.hpp"
#include "util/deadline.hpp"

namespace colligo::plugin {

/// One thread at a time.
class PmiClient {
 public:
  /// Nothing unless the launcher has passed this process a socket for PMI.
  static std::optional<PmiClient> from_environment();

  bootstrap::MpiWorld world() const { return world_; }

  /// A collective over all of the launcher's processes. Returns rank 0's `text`, which has no space or line break.
  std::string broadcast(const std::string& text, const Deadline& deadline);

  /// Tells the launcher that this process ends in order. Otherwise it would end the others.
  void finalize();

 private:
  using Reply = std::map<std::string, std::string>;

  PmiClient(int socket, bootstrap::MpiWorld world) : socket_(socket), world_(world) {}

  /// Sends one line, and returns the fields of the line that answers it.
  Reply ask(const std::string& command, const Deadline& deadline) const;

  int socket_;
  bootstrap::MpiWorld world_;
  std::string space_;  // The name of the job's key-value space. Empty until the first broadcast.
  int broadcasts_ = 0;
};

}  // namespace colligo::plugin
