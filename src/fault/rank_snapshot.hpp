// A process's reply to a status request: its progress in each group, and what it is waiting for.
#pragma once

#include <colligo/common.hpp>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace colligo::fault {

/// Identifies a process. It is the same in all the jobs that the process is part of.
using Id = std::uint64_t;

/// How far a process has got in one group.
struct Progress {
  std::uint64_t group = 0;  ///< The group's `context_id`.
  std::string name;
  std::int64_t begun = 0;  ///< The number of the last collective begun. Group creation is number 0.
  std::int64_t completed = 0;
  bool failed = false;
  bool in_call = true;
  std::string last = "forming";  ///< The collective in progress, or else the last call of any kind.

  static auto fields(auto& self) {
    return std::tie(self.group, self.name, self.begun, self.completed, self.failed, self.in_call, self.last);
  }
};

/// A wait that has lasted for longer than calls usually take.
struct Wait {
  static constexpr std::int64_t message = -1;  ///< As `call`: a send or recv.
  static constexpr std::int64_t shrink = -2;
  static constexpr std::int64_t callback = -3;  ///< A callback waits for another.

  std::uint64_t group = 0;
  std::string name;
  std::int64_t call = 0;
  std::string subject;      ///< "call 12 (all_reduce)".
  std::vector<Id> missing;  ///< Those that this process itself is waiting for.
  Duration lasted{};
  bool moving = false;  ///< Whether the call's data has begun to move, or for a collective has moved lately.
  std::string hint{};   ///< "a message from 1 with tag 42 is waiting".

  bool is_same_call(const Wait& other) const { return call != message && group == other.group && call == other.call; }

  static auto fields(auto& self) {
    return std::tie(self.group, self.name, self.call, self.subject, self.missing, self.lasted, self.moving, self.hint);
  }
};

/// An edge of the wait-for graph: process `who` waits in call `where` for process `next`.
struct Step {
  Id who = 0;
  Wait where;
  Id next = 0;

  static auto fields(auto& self) { return std::tie(self.who, self.where, self.next); }
};

/// A process's most recent error. If the process then skips a call or exits, other ranks report this as the cause.
struct RootCause {
  std::vector<Id> culprits;
  std::string text;
  bool unresponsive = false;  ///< Whether the culprits were frozen or cut off.

  static auto fields(auto& self) { return std::tie(self.culprits, self.text, self.unresponsive); }
};

struct RankSnapshot {
  std::vector<Progress> groups{};
  std::vector<Wait> waits{};
  std::optional<RootCause> root_cause{};

  static auto fields(auto& self) { return std::tie(self.groups, self.waits, self.root_cause); }
};

}  // namespace colligo::fault
