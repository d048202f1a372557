#pragma once

#include <map>

#include "fault/comm_state.hpp"
#include "fault/hang_detector.hpp"
#include "p2p/protocol.hpp"
#include "util/stopwatch.hpp"

namespace colligo::p2p {

/// Fails a group when a request needs a rank that is gone or frozen, is part of a deadlock, or has run out of time. One
/// thread at a time.
///
/// A request's own timeout counts from when it is posted. The group's timeout counts only while a thread waits for the
/// request, so that a recv may stay posted for the whole job.
class RequestMonitor {
 public:
  RequestMonitor(fault::CommState& comm_state, Protocol& protocol, Context& context)
      : comm_state_(comm_state), protocol_(protocol), context_(context) {}

  void check();
  /// From now on the shutdown is waiting for all requests.
  void await_all() { awaits_all_ = true; }

  /// For a `try_probe` that has found nothing. Fails the group if the program keeps polling for a rank that has died.
  void note_empty_probe(const Transfer& probe);

  /// Adds the requests whose end may let this process go on. `channel` is as in `fault::Stall`.
  void report(fault::ActivityReport& report, std::uint64_t channel);

  /// For a request that has ended. Other ranks are no longer told that this one waits for it.
  void forget(const Request& request) {
    if (!request.began) return;
    hang_detectors_.erase(request.serial);
    wait_clocks_.erase(request.serial);
  }

 private:
  /// The wait for packets that a rank on another host sent before it died or left.
  struct Drain {
    Deadline due{fault::CommState::gossip_delay};
    std::optional<std::uint64_t> ping;
  };

  /// When the present wait for a request began and was last seen, by `stopwatch_`.
  struct WaitClock {
    Duration began;
    Duration seen;
    unsigned restarts;
  };

  /// The requests with one peer that are alike in whether a thread waits for them.
  struct PeerRequests {
    const Request* most_urgent = nullptr;
    bool has_callback = false;
  };

  /// What `survey` finds. The map's key is the peer, and whether a thread waits.
  struct Pending {
    std::map<std::pair<int, bool>, PeerRequests> by_peer;
    std::map<int, std::uint64_t> moved;  ///< By peer: the bytes of the transfers that are under way.
  };

  bool is_lost(int rank, bool as_receiver);
  bool is_left_without_source(const Request& request) const;
  std::vector<int> other_ranks() const;
  std::vector<int> awaited_ranks(const Request& request) const;
  fault::Failure loss_of(const Transfer& transfer);
  std::string similar_message(const Transfer& transfer);
  std::string hint_for(const Request& request);

  bool is_awaited(const Request& request) const { return awaits_all_ || request.interest().waiters > 0; }
  void advance_clocks();
  Duration counted(const Request& request) const;
  Duration time_left(const Request& request) const;
  Pending survey() const;
  void look_for_hangs();
  fault::Failure blame_lost_senders(const fault::Failure& failure);

  fault::CommState& comm_state_;
  Protocol& protocol_;
  Context& context_;
  bool awaits_all_ = false;
  Stopwatch stopwatch_;
  Duration now_{};  // At the last check.
  Duration previous_check_{};
  std::map<int, Drain> drains_;
  std::set<int> lost_senders_;    // Ranks that have died or left, and whose last messages have arrived.
  std::set<int> frozen_senders_;  // As of the last check.
  std::map<std::uint64_t, WaitClock> wait_clocks_;               // By serial, for requests that have been waited for.
  std::map<std::uint64_t, fault::HangDetector> hang_detectors_;  // For the most urgent requests, by serial.

  Deadline next_probe_check_{Duration::zero()};
  std::map<int, Deadline> probes_of_dead_;  // By source: when polling for it becomes an error.
};

}  // namespace colligo::p2p
