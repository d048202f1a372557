// Exit hooks. A vendor's library tears itself down at exit, before the destructors of static groups that were created
// before the library started. These hooks let such groups finish their device work first.
#pragma once

#include <functional>
#include <memory>

#include "device/vendor.hpp"

namespace colligo::device {

/// Runs `action` at exit, before `vendor` tears itself down. `vendor` must already be initialised. Releasing the
/// returned pointer cancels the action.
std::shared_ptr<void> before_vendor_exits(const Vendor& vendor, std::function<void()> action);

/// Whether those actions have run, after which no vendor's library may be called.
bool vendors_have_exited();

}  // namespace colligo::device
