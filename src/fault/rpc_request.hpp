#pragma once

#include "fault/paxos.hpp"

namespace colligo::fault {

/// What one process asks another's RPC server.
struct RpcRequest {
  enum class Topic : std::uint8_t {
    job,            ///< Which job is this? For `colligo status`.
    status,         ///< Where are all of its ranks? Likewise.
    snapshot,       ///< Where are you? Rank `asker` of `group` wants to know, since it waits in call `number`.
    paxos_message,  ///< How do you vote in agreement `number` of `group`?
  };

  Topic topic = Topic::job;
  std::uint64_t group = 0;
  std::int64_t number = 0;
  int asker = 0;
  PaxosMessage paxos_message{};

  static auto fields(auto& self) {
    return std::tie(self.topic, self.group, self.number, self.asker, self.paxos_message);
  }
};

}  // namespace colligo::fault
