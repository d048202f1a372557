// The transports that come from plugins: Backend::ucx and Backend::mpi.
#pragma once

#include <colligo/device.hpp>
#include <memory>
#include <string>

#include "transport/transport.hpp"
#include "util/settings.hpp"

namespace colligo::transport {

struct TransportOptions {
  /// For MPI: how long to wait for its initialisation, which waits for all of the launcher's processes.
  Duration timeout = settings::default_timeout();

  /// For UCX: a numeric address of this host that other hosts are known to reach. COLLIGO_INTERFACE overrides it.
  std::string reachable_at{};

  /// For UCX, which chooses its protocols by how many peers it must expect, and by how many ranks share a card.
  int job_ranks = 1;
  int host_ranks = 1;
};

/// Throws InvalidArgument, saying what to install, if the transport is missing. Neither loads nor starts its library.
void require(Backend transport);

/// Throws like `require`, and throws InvalidArgument if there is no MPI launcher or MPI's thread level is too low. The
/// MPI transport's `connect` throws InvalidArgument if its peers are not distinct processes of one MPI job.
std::unique_ptr<Transport> open_transport(Backend transport, const TransportOptions& options = {});

/// Whether this process may use an active RDMA port, and UCX loads. Without such a port UCX is not loaded.
bool has_rdma();

}  // namespace colligo::transport
