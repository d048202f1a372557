#pragma once

#include <map>

#include "fault/comm_state.hpp"
#include "fault/hang_detector.hpp"
#include "p2p/protocol.hpp"
#include "util/stopwatch.hpp"

namespace colligo::p2p {

/// Fails the group when a request needs a rank that is gone or frozen, or has run out of time. One thread at a time.
class RequestMonitor {
 public:
  RequestMonitor(fault::CommState& comm_state, Protocol& protocol) : comm_state_(comm_state), protocol_(protocol) {}

  /// Does nothing within a `tick` of the last check. `blocked` says whether a thread of the program's is waiting.
  void check(bool blocked);

  /// For a request that has ended. Other ranks are no longer told that this one waits for it.
  void forget(const Request& request) {
    if (request.began) hang_detectors_.erase(request.serial);
  }

 private:
  bool is_lost(int rank, bool as_receiver);
  fault::Failure loss_of(const Request& request, const std::vector<int>& others);
  void look_for_hangs(const std::vector<int>& others, bool blocked);

  fault::CommState& comm_state_;
  Protocol& protocol_;
  Deadline next_check_{Duration::zero()};
  Stopwatch stopwatch_;
  std::map<int, Deadline> drain_deadlines_;                      // For what a rank on another host sent before it went.
  std::map<std::uint64_t, fault::HangDetector> hang_detectors_;  // For each peer's most urgent request, by serial.
};

}  // namespace colligo::p2p
