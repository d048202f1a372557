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

/// If `address` is device memory that the host cannot access, returns the device's type, and otherwise `cpu`. Asks only
/// the drivers that the process has already loaded.
DeviceType hidden_on(const void* address);

}  // namespace colligo::device
