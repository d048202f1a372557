#pragma once

#include <functional>

#include "fault/ancestor_probe.hpp"
#include "fault/deadlock_detector.hpp"
#include "fault/diagnosis.hpp"
#include "fault/rank_map.hpp"
#include "fault/status_registry.hpp"

namespace colligo::fault {

/// Diagnoses a long wait, on the waiting thread. In each periodic *round* it requests a `RankSnapshot` from the ranks
/// involved, and then from the ranks that those wait for. Of all ranks that wait in one collective, only one runs the
/// rounds. If the ranks that it waits for are waiting too, it has a `DeadlockDetector` look into that.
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
    bool attended = true;        ///< False while no thread of the program is blocked on the call.
    Duration spare{};            ///< How long `poll_once` may block waiting for answers.
    std::uint64_t progress = 0;  ///< Zero until the call's data has moved, and different whenever more has.

    // The rest is for messages.
    std::optional<Duration> counted{};  ///< The part of `lasted` that counts towards the timeout. By default, all.
    bool has_callback = false;
    bool seeks_deadlock = false;  ///< One search covers all of a group's messages, so this is set for only one.
    std::string hint{};           ///< As in `Wait`.
  };

  /// Call before each sleep. Returns a failure once a rank that the call needs is frozen, the call is part of a
  /// deadlock, or the timeout has passed. Prints one warning, at `time_to_warn`. For a collective, the caller must hold
  /// no lock.
  std::optional<Failure> poll_once(const Moment& moment);

  /// The failure, if some rank has found the call to be part of a deadlock. Ask before reporting a lost peer, which may
  /// have exited over that same deadlock.
  std::optional<Failure> announced_deadlock();

  /// The members that have been silent for so long that they count as frozen.
  std::set<int> frozen_ranks() const;

  /// Whether answers are outstanding, in which case the waiter should poll again soon.
  bool busy() const { return busy_; }

 private:
  Wait publish(const Moment& moment, std::optional<int>& lowest_asker);
  std::optional<Failure> look_for_deadlock(const Moment& moment);
  bool is_warning_due(const Moment& moment) const;
  bool is_due(const Moment& moment, std::optional<int> lowest_asker);
  void defer(Duration lasted);
  bool may_begin(const Wait& own);
  void begin_round(const Wait& own);
  void ask(Id who);
  void listen(Duration spare);
  bool is_silent(int rank, Duration silence) const;
  bool is_overdue(const Wait& own) const;
  void end_round(const Diagnosis& diagnosis, const Wait& own, const Moment& moment);
  std::optional<Failure> find_frozen(const Diagnosis& diagnosis, const Moment& moment) const;
  Failure time_out(const Diagnosis& diagnosis, const Wait& own) const;
  std::string explain(const Diagnosis& diagnosis, const Wait& own) const;
  std::string explain_causes(const Diagnosis& diagnosis) const;
  std::vector<int> culprits(const Diagnosis& diagnosis) const;

  Config config_;
  int rank_;
  Duration period_;
  Duration next_round_;
  Duration deferred_until_{};
  StatusRegistry::Registration<StatusRegistry::WaitEntry> registration_;
  bool warned_ = false;

  // As of the last `poll_once`:
  Duration counted_{};
  std::uint64_t progress_ = 0;
  Duration last_progress_{};  // On the scale of `Moment::lasted`, as are `round_began_` and the other moments.
  Duration quiet_{};          // The time since then.

  std::optional<BlockedThread> blocked_;  // The thread that waits in a collective.
  std::optional<DeadlockDetector> deadlock_detector_;
  Duration next_search_ = DeadlockDetector::period;

  std::optional<AncestorProbe> probe_;
  std::shared_ptr<const PeerTable> scope_;  // The job whose ranks can be asked. Set along with `query_`.
  std::optional<PeerQuery> query_;
  std::map<int, Duration> silences_;  // By rank in `scope_`.
  std::optional<Duration> round_began_;
  bool final_round_ = false;  // Whether the round began after the timeout.
  bool busy_ = false;
  std::vector<Id> members_;
  Survey survey_;
};

/// How long a wait with this `timeout` may last before a warning is printed.
Duration time_to_warn(Duration timeout);

}  // namespace colligo::fault
