// Whether buffers lie where the caller says. The calls are otherwise valid.
#pragma once

#include <colligo/call.hpp>
#include <string>

#include "device/driver.hpp"

namespace colligo::device {

/// Sets `refusal` if a buffer that is said to be host memory is not. Takes a few nanoseconds for memory near any that
/// it has seen before.
void check_host_memory(const ConstBuffer& buffer, std::string& refusal);
void check_host_memory(const Call& call, int rank, std::string& refusal);

/// The driver for buffers that are said to be on a device. Throws Error if it is missing, if there is no such
/// device, or if a buffer is elsewhere.
Driver& check_device_memory(const ConstBuffer& buffer);
Driver& check_device_memory(const Call& call, int rank);

}  // namespace colligo::device
