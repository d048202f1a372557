// Checks that buffers are on the device that the caller names. The calls have passed the other argument checks.
#pragma once

#include <colligo/call.hpp>
#include <string>

#include "device/driver.hpp"

namespace colligo::device {

/// Whether `check_host_memory` has passed a buffer that starts in the same 2 MiB region.
bool is_known_host_memory(const void* address);

/// Sets `refusal` if a buffer that is given as host memory is device memory. Takes a few nanoseconds if the buffer
/// starts in a 2 MiB region that has been checked before.
void check_host_memory(const ConstBuffer& buffer, std::string& refusal);
void check_host_memory(const Call& call, int rank, std::string& refusal);

/// Checks buffers that are given as device memory, and returns their driver. Throws Error if the driver is missing, if
/// there is no such device, or if a buffer is not on it.
Driver& check_device_memory(const ConstBuffer& buffer);
Driver& check_device_memory(const Call& call, int rank);

}  // namespace colligo::device
