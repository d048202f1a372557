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
  /// Throws InvalidArgument if the library cannot be loaded.
  virtual void load() = 0;

  /// `devices` are IP interfaces and RDMA ports, such as "eth0" and "mlx5_0:1".
  virtual std::unique_ptr<Transport> open(const std::vector<std::string>& devices) = 0;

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
