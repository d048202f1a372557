// Cray MPICH keeps its GPU support in a separate library, the GTL, which a program is expected to link. If
// MPICH_GPU_SUPPORT_ENABLED is 1, as sites set it by default, MPI_Init aborts a process that has not loaded one.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "util/settings.hpp"

namespace colligo::plugin {

/// Loads the GTL if the environment asks for GPU support. Returns false if it does, and there is none to load.
inline bool provide_gtl() {
  if (settings::read("MPICH_GPU_SUPPORT_ENABLED") != "1") return true;
  constexpr std::array names{"libmpi_gtl_cuda.so.0", "libmpi_gtl_hsa.so.0", "libmpi_gtl_ze.so.0"};
  return std::ranges::any_of(std::array{RTLD_NOLOAD, 0}, [&](int only_if_loaded) {
    const auto loads = [&](const char* name) {
      return dlopen(name, RTLD_LAZY | RTLD_GLOBAL | only_if_loaded) != nullptr;
    };
    return std::ranges::any_of(names, loads);
  });
}

/// Turns GPU support off for as long as it lives, which must be through MPI_Init. Colligo gives MPI only host memory.
class GpuSupportOff {
 public:
  GpuSupportOff() { setenv("MPICH_GPU_SUPPORT_ENABLED", "0", 1); }
  GpuSupportOff(const GpuSupportOff&) = delete;
  ~GpuSupportOff() { setenv("MPICH_GPU_SUPPORT_ENABLED", "1", 1); }
};

}  // namespace colligo::plugin
