#pragma once

#include <functional>

#include "fault/diagnosis.hpp"
#include "fault/rank_map.hpp"
#include "fault/status_registry.hpp"

namespace colligo::fault {

/// Finds out, on the waiter's own thread, why a wait lasts. From time to time it asks the ranks involved where they
/// are, and then those that they wait for. Of all who wait in one collective, only one does that.
class HangDetector {
 public:
  /// Shorter waits need none.
  static constexpr Duration threshold = std::chrono::milliseconds(10);

  struct Config {
    const RankMap& rank_map;
    std::int64_t call;    ///< Its number, or `Wait::message`.
    std::string subject;  ///< "call 12 (all_reduce)".
    Duration timeout;
    /// Whether that member may be late without the waiter missing it. Empty if none may.
    std::function<bool(int)> may_be_late{};
    /// Whether a failure that this waiter finds reaches all who wait in the call, so that one may ask for all.
    bool shared = true;
  };

  explicit HangDetector(Config config);

  struct Moment {
    Duration lasted;
    const std::vector<int>& missing;
    bool attended = true;  ///< False while no thread of the program's is held up.
    Duration spare{};      ///< How long the waiter can do without looking at anything else.
  };

  /// Before each sleep. Returns the failure once a rank that is needed is frozen, or the timeout has passed.
  /// Before that it prints one warning.
  std::optional<Failure> poll_once(const Moment& moment);

  /// Whether answers are coming in, so that the waiter should not sleep for long.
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

  std::shared_ptr<const PeerTable> scope_;  // Whose ranks can be asked. Set along with `fanout_`.
  std::optional<control::RpcFanout> fanout_;
  std::optional<Duration> round_began_;
  bool busy_ = false;
  std::vector<Id> members_;
  Survey survey_;
};

/// When a wait with that timeout is worth a warning.
Duration time_to_warn(Duration timeout);

}  // namespace colligo::fault
