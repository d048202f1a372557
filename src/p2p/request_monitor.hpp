#pragma once

#include <map>

#include "fault/comm_state.hpp"
#include "fault/hang_detector.hpp"
#include "p2p/protocol.hpp"
#include "util/stopwatch.hpp"

namespace colligo::p2p {

/// Fails a group when a request needs a rank that is gone or frozen, or has run out of time. One thread at a time.
class RequestMonitor {
 public:
  RequestMonitor(fault::CommState& comm_state, Protocol& protocol, const Context& context)
      : comm_state_(comm_state), protocol_(protocol), pending_(context.pending()) {}

  /// `blocked` says whether a thread of the program's is waiting.
  void check(bool blocked);

  /// For a request that has ended. Other ranks are no longer told that this one waits for it.
  void forget(const Request& request) {
    if (request.began) hang_detectors_.erase(request.serial);
  }

 private:
  /// The wait for what a rank on another host sent before it went.
  struct Drain {
    Deadline due{fault::CommState::gossip_delay};
    std::optional<std::uint64_t> ping;
  };

  bool is_lost(int rank, bool as_receiver);
  fault::Failure loss_of(const Request& request, const std::vector<int>& others);
  void look_for_hangs(const std::vector<int>& others, bool blocked);

  fault::CommState& comm_state_;
  Protocol& protocol_;
  const IntrusiveList<Request>& pending_;
  Stopwatch stopwatch_;
  std::map<int, Drain> drains_;
  std::map<std::uint64_t, fault::HangDetector> hang_detectors_;  // For each peer's most urgent request, by serial.
};

}  // namespace colligo::p2p
