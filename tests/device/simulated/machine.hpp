// A machine with eight simulated GPUs, behind stand-ins for CUDA's driver, HIP's runtime and NCCL. It is as
// unforgiving as the rules allow: the host cannot touch device memory, and all work on a stream runs late.
#pragma once

#include <colligo/common.hpp>
#include <cstddef>
#include <functional>

namespace simulated {

inline constexpr int devices = 8;

/// The calling thread's device, or -1.
COLLIGO_API int current_device();

/// Where the bytes at `address` really are: hidden for device memory, and just there for host memory.
/// Ends the process if they reach out of an allocation.
COLLIGO_API std::byte* resolve(const void* address, std::size_t bytes);

/// A null `stream` is the current device's default one.
COLLIGO_API void enqueue(void* stream, std::function<void()> work);

/// Whether work on `stream` goes into a graph.
COLLIGO_API bool capturing(void* stream);

}  // namespace simulated
