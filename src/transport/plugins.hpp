// The transports that come from plugins: Backend::ucx and Backend::mpi.
#pragma once

#include <colligo/device.hpp>
#include <memory>
#include <string>

#include "transport/transport.hpp"
#include "util/settings.hpp"

namespace colligo::transport {

struct TransportOptions {
  /// For MPI, whose start waits for all of the launcher's processes.
  Duration timeout = settings::default_timeout();

  /// For UCX: a numeric address of this host that other hosts are known to reach. COLLIGO_INTERFACE comes first.
  std::string reachable_at{};
};

/// Throws InvalidArgument, saying what to install, if the transport is missing. Neither loads nor starts its library.
void require(Backend transport);

/// Throws as `require`, and InvalidArgument if MPI cannot serve: no MPI launcher, or too low a thread level. The
/// transport's `connect` throws InvalidArgument if its peers are not distinct processes of one MPI job.
std::unique_ptr<Transport> open_transport(Backend transport, const TransportOptions& options = {});

/// Whether this process may use an active RDMA port, and UCX loads. Without such a port UCX is left alone.
bool has_rdma();

}  // namespace colligo::transport
