#pragma once

#include <functional>

#include "fault/diagnosis.hpp"
#include "fault/rank_map.hpp"
#include "fault/status_registry.hpp"

namespace colligo::fault {

/// Diagnoses a long wait, on the waiting thread. In each periodic *round* it requests a `RankSnapshot` from the ranks
/// involved, and then from the ranks that those wait for. Of all ranks that wait in one collective, only one runs the
/// rounds.
class HangDetector {
 public:
  /// Shorter waits do not need a `HangDetector`.
  static constexpr Duration threshold = std::chrono::milliseconds(10);

  struct Config {
    const RankMap& rank_map;
    std::int64_t call;    ///< The collective's number, or `Wait::message`.
    std::string subject;  ///< "call 12 (all_reduce)".
    Duration timeout;
    /// Whether the given member may be late even though it is not in `Moment::missing`. Empty if none may.
    std::function<bool(int)> may_be_late{};
    /// Whether a failure found here reaches all ranks that wait in the call, so that one of them can run the rounds for
    /// all.
    bool shared = true;
  };

  explicit HangDetector(Config config);

  struct Moment {
    Duration lasted;
    const std::vector<int>& missing;
    bool attended = true;  ///< False while no thread of the program is blocked on the call.
    Duration spare{};      ///< How long `poll_once` may block waiting for answers.
  };

  /// Call before each sleep. Returns a failure once a rank that the call needs is frozen, or the timeout has passed.
  /// Prints one warning, at `time_to_warn`.
  std::optional<Failure> poll_once(const Moment& moment);

  /// Whether answers are outstanding, in which case the waiter should poll again soon.
  bool busy() const { return busy_; }

 private:
  bool is_due(const Moment& moment, std::optional<int> rival);
  void begin_round(const Wait& own);
  void ask(Id who);
  void listen(Duration spare);
  std::optional<Failure> conclude(const Diagnosis& diagnosis, const Moment& moment) const;
  std::string explain(const Diagnosis& diagnosis) const;
  std::vector<int> culprits(const Diagnosis& diagnosis) const;
  std::string name(Id who) const;

  Config config_;
  int rank_;
  Duration period_;
  Duration next_round_;
  Duration rival_heard_until_{};
  StatusRegistry::Registration<StatusRegistry::WaitEntry> registration_;
  bool warned_ = false;

  std::shared_ptr<const PeerTable> scope_;  // The job whose ranks can be asked. Set along with `fanout_`.
  std::optional<control::RpcFanout> fanout_;
  std::optional<Duration> round_began_;
  bool busy_ = false;
  std::vector<Id> members_;
  Survey survey_;
};

/// How long a wait with this `timeout` may last before a warning is printed.
Duration time_to_warn(Duration timeout);

}  // namespace colligo::fault
