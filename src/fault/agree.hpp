#pragma once

#include "fault/comm_state.hpp"
#include "fault/control_service.hpp"

namespace colligo::group {

/// Takes this rank through agreement `number` of a group, which works though the group has failed, and returns the
/// verdict that every member gets. Members that do not come within `timeout` are left out of it.
///
/// Throws Unresponsive if this rank's side has no majority, and Aborted if it is interrupted. It may then try again.
health::Verdict reach_verdict(context::Office& office, host::Link& link, std::int64_t number, std::int64_t note,
                              Duration timeout);

}  // namespace colligo::group
