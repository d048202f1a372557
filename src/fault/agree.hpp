#pragma once

#include "fault/comm_state.hpp"
#include "fault/control_service.hpp"

namespace colligo::fault {

/// Agrees on the surviving members of a group, like ULFM's MPI_Comm_agree; it works even if the group has failed.
/// `number` counts the group's agreements, and `note` is a value that this rank contributes. Every member gets the same
/// decision. Members that do not call this within `timeout` are left out of it.
///
/// Throws Unresponsive if this rank cannot reach a majority, and Aborted if it is interrupted. The call may be retried.
Decision agree(ControlService& control_service, CommState& comm_state, std::int64_t number, std::int64_t note,
               Duration timeout);

}  // namespace colligo::fault
