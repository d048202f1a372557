// The drivers and vendor libraries, which are loaded on first need.
#pragma once

#include <colligo/device.hpp>

#include "device/driver.hpp"
#include "device/vendor.hpp"

namespace colligo::device {

/// Both throw InvalidArgument, with the reason, if the plugin or its library cannot be loaded.
Driver& driver(DeviceType type);
Vendor& vendor(Backend backend);

/// Whether the library for that type of device can be loaded.
bool has_vendor(DeviceType type);

/// The library that serves a type of device. oneCCL also serves the CPU.
Backend vendor_backend(DeviceType type);

/// The type of device that alone can reach `address`, as far as the drivers already in the process know; else `cpu`.
DeviceType hidden_on(const void* address);

}  // namespace colligo::device
