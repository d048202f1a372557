#pragma once

#include <colligo/call.hpp>
#include <functional>
#include <optional>

#include "coll/signature.hpp"
#include "fault/comm_state.hpp"
#include "fault/hang_detector.hpp"

namespace colligo::host {

/// The collective that a rank is in: its timeout, and the verdict when a wait within it lasts.
/// Used by one thread at a time.
class Turn {
 public:
  explicit Turn(Link& link) : link_(link) {}

  Link& link() const { return link_; }

  /// Begins the group's next call. Call 0 is the one in which the members first meet. A coalesced list has no kind.
  void begin(std::optional<Kind> kind, Duration timeout) {
    link_.count_call();
    kind_ = kind;
    timeout_ = timeout;
  }

  /// Must follow, however the call ends.
  void end() {
    stopwatch_.reset();
    inquest_.reset();
  }

  /// "call 12".
  std::string subject() const;
  /// "call 12 (all_reduce)".
  std::string title() const;

  /// Whether `rank` will make no more calls.
  bool gone(int rank) const { return link_.gone(rank) || (deserted && deserted(rank)); }

  /// A waiter takes this before its last look at what has come: what came before the trouble still counts.
  struct Outlook {
    bool failed;
    Duration lasted;
  };
  Outlook outlook();

  /// Before a sleep. Throws if there is no point in waiting for the ranks that are `missing`, and otherwise
  /// returns for how long to. `gone` are ranks that the call cannot do without.
  Duration judge(Outlook outlook, std::vector<int> gone, const std::vector<int>& missing);

  std::function<void()> watch;        ///< Called before each sleep; may throw.
  std::function<bool(int)> deserted;  ///< While the group forms: whether a member has left its parent.
  StandIn stand_in;                   ///< For the next series of steps.

 private:
  void inquire(Duration lasted, const std::vector<int>& missing);

  Link& link_;
  std::optional<Kind> kind_;
  Duration timeout_{};
  std::optional<Stopwatch> stopwatch_;  // Started at the call's first sleep, so that quick calls never read the clock.
  std::unique_ptr<Inquest> inquest_;
};

}  // namespace colligo::host
