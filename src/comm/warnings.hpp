#pragma once

#include "bootstrap/placement.hpp"

namespace colligo::comm {

/// `bootstrap::locate`, and a warning for each misspelt setting: once in a process, and from one rank of a job.
bootstrap::Placement locate_and_warn(const Options& options, Duration timeout);

}  // namespace colligo::comm
