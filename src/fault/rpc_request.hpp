#pragma once

#include "fault/activity.hpp"
#include "fault/paxos.hpp"

namespace colligo::fault {

/// A request to another process's `ControlService`.
struct RpcRequest {
  enum class Topic : std::uint8_t {
    job,            ///< Returns a `JobSummary`, for `colligo status`.
    status,         ///< Returns the `JobStatus` of all ranks once it is collected, for `colligo status`.
    snapshot,       ///< Returns a `RankSnapshot` to rank `asker` of `group`, which waits in call `number`.
    paxos_message,  ///< Returns the `Acceptor`'s reply in agreement `number` of `group`.
    activity,       ///< Returns the process's `Activity`.
    all_activity,   ///< The same, after a look at all of its threads.
    deadlock,       ///< Fails the groups of `deadlock`.
  };

  Topic topic = Topic::job;
  std::uint64_t group = 0;
  std::int64_t number = 0;
  int asker = 0;
  PaxosMessage paxos_message{};
  Deadlock deadlock{};

  static auto fields(auto& self) {
    return std::tie(self.topic, self.group, self.number, self.asker, self.paxos_message, self.deadlock);
  }
};

}  // namespace colligo::fault
