// The MPI calls that the plugin makes, behind one interface for both the MPICH and Open MPI ABIs.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "bootstrap/mpi.hpp"
#include "mpi/libraries.hpp"

namespace colligo::plugin {

/// Each method throws Error, with MPI's error string, if MPI returns an error.
class MpiCalls {
 public:
  /// A communicator, message or request.
  using Handle = std::intptr_t;

  /// A message matched by MPI_Improbe. No other receive can take it, though its data may still be at the sender.
  struct Arrival {
    Handle message;
    int source;
    int tag;
    std::size_t bytes;
  };

  virtual ~MpiCalls() = default;

  virtual bool initialised() = 0;
  virtual bool finalised() = 0;
  virtual void initialise() = 0;
  virtual void finalise() = 0;
  virtual int thread_level() = 0;
  virtual bootstrap::MpiWorld world() = 0;
  virtual int highest_tag() = 0;

  /// `hook` runs at the start of MPI_Finalize, whoever calls it, while MPI still works.
  virtual void before_finalising(std::function<void()> hook) = 0;

  /// Waits for all `members`, ranks of MPI_COMM_WORLD, to make the same call. `key` tells concurrent calls apart.
  virtual Handle create_communicator(const std::vector<int>& members, std::uint64_t key) = 0;

  virtual std::optional<Arrival> next_arrival(Handle communicator) = 0;
  virtual Handle start_send(Handle communicator, int rank, int tag, std::span<const std::byte> bytes) = 0;
  virtual Handle start_recv(const Arrival& arrival, std::byte* bytes) = 0;
  virtual Handle start_broadcast(Handle communicator, std::span<std::byte> bytes) = 0;
  virtual Handle start_barrier(Handle communicator) = 0;

  /// Calls MPI_Test. `request` is no longer valid once this has returned true or thrown.
  virtual bool is_complete(Handle request) = 0;
};

std::unique_ptr<MpiCalls> bind_calls(const MpiLibrary& library);

}  // namespace colligo::plugin
