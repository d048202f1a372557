#pragma once

#include <chrono>
#include <string_view>

#define COLLIGO_API __attribute__((visibility("default")))

namespace colligo {

/// The type of every timeout. `Duration::max()` means no limit.
using Duration = std::chrono::nanoseconds;

/// The loaded library's version, such as "0.1.0". All ranks of a job must have the same one.
COLLIGO_API std::string_view version();

}  // namespace colligo
