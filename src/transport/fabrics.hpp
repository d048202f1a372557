// The interfaces that the UCX and MPI plugins implement. Each plugin is available only if its library is installed, and
// loads that library on first use.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "bootstrap/mpi.hpp"
#include "transport/transport.hpp"

namespace colligo::transport {

class UcxFabric {
 public:
  struct Setup {
    std::vector<std::string> devices;  ///< IP interfaces and RDMA ports, such as "eth0" and "mlx5_0:1".
    int job_ranks;
    int host_ranks;
  };

  /// Throws InvalidArgument if the library cannot be loaded. `rdma` says whether this host has an RDMA port.
  virtual void load(bool rdma) = 0;

  virtual std::unique_ptr<Transport> open(const Setup& setup) = 0;

 protected:
  ~UcxFabric() = default;
};

class MpiFabric : public bootstrap::MpiRendezvous {
 public:
  virtual std::unique_ptr<Transport> open(Duration timeout) = 0;

 protected:
  ~MpiFabric() = default;
};

}  // namespace colligo::transport
