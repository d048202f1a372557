// Finds calls that wait for each other, from the `Activity` of each process.
#pragma once

#include <map>
#include <set>

#include "fault/activity.hpp"

namespace colligo::fault {

/// The call from which the search starts. For `Wait::message` and `Wait::callback`, it stands for all such waits of
/// `self` in the group.
struct SuspectCall {
  Id self = 0;
  std::uint64_t group = 0;
  std::int64_t call = 0;
  std::set<Id> late{};  ///< For a collective: the members that may not have begun it.
};

struct DeadlockSearch {
  std::optional<Deadlock> deadlock{};
  std::vector<Id> unasked{};  ///< Processes whose `Activity` is still needed, the most useful first.
  Duration lasted{};          ///< The shortest that any wait in `deadlock->cycle` has lasted.
};

/// Looks for a deadlock of which `suspect` is a part, among the processes that have reached the state `least`. A
/// process that did not answer is `running` in `seen`.
///
/// With `waiting`, one endless wait is enough to make a process stuck, so the result is good only for a warning. From
/// `blocked` on, all of its stalls must be endless, and a deadlock is returned only if `suspect` should fail for it.
DeadlockSearch find_deadlock(const SuspectCall& suspect, const std::map<Id, Activity>& seen, Activity::State least);

}  // namespace colligo::fault
