#pragma once

#include "bootstrap/placement.hpp"

namespace colligo::context {

/// `rendezvous::locate`, and a warning for each misspelt setting: once in a process, and from one rank of a job.
rendezvous::Placement locate_and_warn(const Options& options, Duration timeout);

}  // namespace colligo::context
