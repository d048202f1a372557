#pragma once

#include "fault/paxos.hpp"

namespace colligo::health {

/// What one process asks another's clerk.
struct Question {
  enum class Topic : std::uint8_t {
    job,       ///< Which job is this? For `colligo status`.
    status,    ///< Where are all of its ranks? Likewise.
    sighting,  ///< Where are you? Rank `asker` of `group` wants to know, since it waits in call `number`.
    motion,    ///< How do you vote in agreement `number` of `group`?
  };

  Topic topic = Topic::job;
  std::uint64_t group = 0;
  std::int64_t number = 0;
  int asker = 0;
  Motion motion{};

  static auto fields(auto& self) { return std::tie(self.topic, self.group, self.number, self.asker, self.motion); }
};

}  // namespace colligo::health
