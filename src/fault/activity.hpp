// A process's reply when a deadlock is suspected: whether it can still make a call, and what could let it.
#pragma once

#include "fault/rank_snapshot.hpp"

namespace colligo::fault {

/// A call whose end may let its process make another: a collective in progress, or a message that a thread waits for or
/// that has a callback.
struct Stall {
  Wait wait;  ///< For a message, any one of `wait.missing` can end it.
  Duration timeout = Duration::max();
  Duration time_left = Duration::max();
  bool attended = true;       ///< False for a message that only has a callback.
  std::uint64_t channel = 0;  ///< For a message: identifies its `Traffic`.
  bool lost_sender = false;   ///< Whether a recv from any source leaves a dead or frozen rank out of `wait.missing`.

  static auto fields(auto& self) {
    return std::tie(self.wait, self.timeout, self.time_left, self.attended, self.channel, self.lost_sender);
  }
};

/// Counts the packets of messages to and from a process on another host. If the two ends' counts differ, some are in
/// flight.
struct Traffic {
  std::uint64_t channel = 0;
  Id peer = 0;
  std::uint64_t sent = 0;
  std::uint64_t received = 0;

  static auto fields(auto& self) { return std::tie(self.channel, self.peer, self.sent, self.received); }
};

/// A group that has not failed, and the last collective begun in it.
struct Position {
  std::uint64_t group = 0;
  std::int64_t begun = 0;

  static auto fields(auto& self) { return std::tie(self.group, self.begun); }
};

struct Activity {
  /// Each state implies those before it, `running` aside.
  enum class State : std::uint8_t {
    running,
    waiting,   ///< One of the program's threads or callbacks waits.
    blocked,   ///< The main thread and the library's threads cannot go on until one of `stalls` ends.
    quiescent  ///< Nor can any other thread that might make a call.
  };

  State state = State::running;
  std::vector<Stall> stalls{};
  std::vector<Position> groups{};  ///< Empty while `running`.
  std::vector<Traffic> traffic{};
  std::uint64_t digest = 0;  ///< Changes whenever a thread has gone on or data has moved.
  // These two are by the process's own clock.
  Duration taken{};
  Duration checked{};  ///< Since this time, every waiting thread has found its condition still false.

  static auto fields(auto& self) {
    return std::tie(self.state, self.stalls, self.groups, self.traffic, self.digest, self.taken, self.checked);
  }
};

/// Calls that wait for each other.
struct Deadlock {
  std::vector<Id> processes{};          ///< Every process on a cycle of these calls, ascending.
  std::vector<Step> cycle{};            ///< One such cycle.
  std::vector<std::uint64_t> groups{};  ///< The groups to fail.

  static auto fields(auto& self) { return std::tie(self.processes, self.cycle, self.groups); }
};

}  // namespace colligo::fault
