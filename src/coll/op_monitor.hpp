#pragma once

#include <colligo/call.hpp>
#include <functional>
#include <optional>

#include "coll/signature.hpp"
#include "fault/comm_state.hpp"
#include "fault/hang_detector.hpp"

namespace colligo::coll {

/// The collective that a rank is in: its timeout, and the decision when a wait within it lasts.
/// Used by one thread at a time.
class OpMonitor {
 public:
  explicit OpMonitor(fault::CommState& comm_state) : comm_state_(comm_state) {}

  fault::CommState& comm_state() const { return comm_state_; }

  /// Begins the group's next call. Call 0 is the one in which the members first meet. A coalesced list has no kind.
  void begin(std::optional<Kind> kind, Duration timeout) {
    comm_state_.count_call();
    kind_ = kind;
    timeout_ = timeout;
  }

  /// Must follow, however the call ends.
  void end() {
    stopwatch_.reset();
    hang_detector_.reset();
  }

  /// "call 12".
  std::string subject() const;
  /// "call 12 (all_reduce)".
  std::string title() const;

  /// Whether `rank` will make no more calls.
  bool gone(int rank) const { return comm_state_.gone(rank) || (deserted && deserted(rank)); }

  /// A waiter takes this before its last look at what has come: what came before the trouble still counts.
  struct Outlook {
    bool failed;
    Duration lasted;
  };
  Outlook outlook();

  /// Before a sleep. Throws if there is no point in waiting for the ranks that are `missing`, and otherwise
  /// returns for how long to. `gone` are ranks that the call cannot do without.
  Duration judge(Outlook outlook, std::vector<int> gone, const std::vector<int>& missing);

  std::function<void()> watch;           ///< Called before each sleep; may throw.
  std::function<bool(int)> deserted;     ///< While the group forms: whether a member has left its parent.
  SignatureOverride signature_override;  ///< For the next series of steps.

 private:
  void inquire(Duration lasted, const std::vector<int>& missing);

  fault::CommState& comm_state_;
  std::optional<Kind> kind_;
  Duration timeout_{};
  std::optional<Stopwatch> stopwatch_;  // Started at the call's first sleep, so that quick calls never read the clock.
  std::unique_ptr<fault::HangDetector> hang_detector_;
};

}  // namespace colligo::coll
