#pragma once

#include "bootstrap/placement.hpp"

namespace colligo::comm {

/// Calls `bootstrap::locate`, and warns of each misspelt setting: once per process, and from only one rank of a job.
bootstrap::Placement locate_and_warn(const Options& options, Duration timeout);

}  // namespace colligo::comm
