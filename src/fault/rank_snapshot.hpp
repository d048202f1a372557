// What a process says when asked where it is.
#pragma once

#include <colligo/common.hpp>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace colligo::fault {

/// Names a process in all the jobs that it is part of.
using Id = std::uint64_t;

/// A process's part in a group.
struct Progress {
  std::uint64_t group = 0;  ///< Its key.
  std::string name;
  std::int64_t begun = 0;  ///< The number of the last collective that the process began. Forming is number 0.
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

  std::uint64_t group = 0;
  std::string name;
  std::int64_t call = 0;
  std::string subject;      ///< "call 12 (all_reduce)".
  std::vector<Id> missing;  ///< Those that this process itself is waiting for.
  Duration lasted{};

  bool is_same_call(const Wait& other) const { return call != message && group == other.group && call == other.call; }

  static auto fields(auto& self) {
    return std::tie(self.group, self.name, self.call, self.subject, self.missing, self.lasted);
  }
};

/// The error that a process has just had. If it now fails to come, or exits, that is the first cause.
struct RootCause {
  std::vector<Id> culprits;
  std::string text;

  static auto fields(auto& self) { return std::tie(self.culprits, self.text); }
};

struct RankSnapshot {
  std::vector<Progress> groups{};
  std::vector<Wait> waits{};
  std::optional<RootCause> root_cause{};

  static auto fields(auto& self) { return std::tie(self.groups, self.waits, self.root_cause); }
};

}  // namespace colligo::fault
