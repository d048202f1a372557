#pragma once

#include <colligo/common.hpp>
#include <cstdint>
#include <string_view>
#include <vector>

namespace colligo {

enum class DeviceType : std::uint8_t { cpu, cuda, hip, xpu };

/// Where a buffer lives, and the stream whose earlier work a call on it must follow.
struct Device {
  DeviceType type = DeviceType::cpu;
  int index = 0;
  void* stream = nullptr;  ///< `cudaStream_t`, `hipStream_t` or `sycl::queue*`; null is the default one.
};

/// The route that a collective takes. Host buffers go through shared memory on every route but `ccl`.
enum class Backend : std::uint8_t {
  automatic,  ///< The vendor's library where every rank has it and its own device; otherwise `shm`.
  shm,        ///< Shared memory; device buffers are staged through it.
  nccl,
  rccl,
  ccl,
  tcp,  ///< As `shm`, with this transport between hosts.
  ucx,
  mpi,
};

COLLIGO_API std::string_view name(DeviceType type);
COLLIGO_API std::string_view name(Backend backend);

/// The backends that this process can load.
COLLIGO_API std::vector<Backend> available_backends();

/// The backend called `name` ("auto", "shm", "nccl", ...).
/// Throws InvalidArgument, listing the available ones, if it is unknown or cannot be loaded.
COLLIGO_API Backend backend_named(std::string_view name);

/// How many devices of this type the process sees: 0 without a driver, and 1 for the CPU.
COLLIGO_API int device_count(DeviceType type);

}  // namespace colligo
