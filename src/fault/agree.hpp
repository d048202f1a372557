#pragma once

#include "fault/comm_state.hpp"
#include "fault/control_service.hpp"

namespace colligo::fault {

/// Takes this rank through agreement `number` of a group, which works though the group has failed, and returns the
/// decision that every member gets. Members that do not come within `timeout` are left out of it.
///
/// Throws Unresponsive if this rank's side has no majority, and Aborted if it is interrupted. It may then try again.
Decision agree(ControlService& control_service, CommState& comm_state, std::int64_t number, std::int64_t note,
               Duration timeout);

}  // namespace colligo::fault
