// A vendor's library tears itself down when the process exits, before any group that is older than it is destroyed.
#pragma once

#include <functional>
#include <memory>

#include "device/vendor.hpp"

namespace colligo::device {

/// Runs `action` at exit, while `vendor`, which has started, still works. Dropping the result cancels that.
std::shared_ptr<void> before_vendor_exits(const Vendor& vendor, std::function<void()> action);

/// Whether those actions have run, after which no vendor's library may be called.
bool vendors_have_exited();

}  // namespace colligo::device
