#pragma once

#include <colligo/call.hpp>
#include <functional>
#include <optional>

#include "coll/signature.hpp"
#include "fault/comm_state.hpp"
#include "fault/hang_detector.hpp"

namespace colligo::coll {

/// Tracks the collective that this rank is in. While the rank waits, checks for timeouts, lost peers and interrupts.
/// Used by one thread at a time.
class OpMonitor {
 public:
  explicit OpMonitor(fault::CommState& comm_state) : comm_state_(comm_state) {}

  fault::CommState& comm_state() const { return comm_state_; }

  /// Begins the group's next call. Call 0 is the creation of the group. `kind` is empty for a coalesced list.
  /// `function` is from its `Label`.
  void begin(std::optional<Kind> kind, Duration timeout, const char* function = nullptr) {
    comm_state_.count_call();
    kind_ = kind;
    function_ = function;
    timeout_ = timeout;
  }

  /// Must follow every `begin`, even if the call throws.
  void end() {
    stopwatch_.reset();
    hang_detector_.reset();
  }

  /// Call before `judge`, to say that the network has moved data, or which step of shared memory the call has reached.
  void note_transfer() { ++transfers_; }
  void note_step(std::uint32_t step) { step_ = step; }

  /// "call 12".
  std::string subject() const;
  /// "call 12 (all_reduce)".
  std::string title() const;

  /// Whether `rank` will make no more calls.
  bool gone(int rank) const { return comm_state_.gone(rank) || (deserted && deserted(rank)); }

  /// Whether the group has failed, and how long the call has waited. A waiter samples this before its last check for
  /// data, so that data which arrived before a failure or the timeout still completes the wait.
  struct Outlook {
    bool failed;
    Duration lasted;
  };
  Outlook outlook();

  /// Call before each sleep. Returns how long to sleep for the `missing` ranks, or throws if the call has failed, timed
  /// out or been interrupted. `gone` lists ranks that the call needs and that have died or left.
  Duration judge(Outlook outlook, std::vector<int> gone, const std::vector<int>& missing);

  std::function<void()> watch;           ///< Called before each sleep; may throw.
  std::function<bool(int)> deserted;     ///< During creation: whether a member has left the parent group.
  SignatureOverride signature_override;  ///< For the next `ShmPrimitives::begin`.

 private:
  void inquire(Duration lasted, const std::vector<int>& missing);

  fault::CommState& comm_state_;
  std::optional<Kind> kind_;
  const char* function_ = nullptr;
  Duration timeout_{};
  std::optional<Stopwatch> stopwatch_;  // Started at the call's first sleep, so that quick calls never read the clock.
  std::unique_ptr<fault::HangDetector> hang_detector_;
  // Their sum is the call's progress.
  std::uint64_t transfers_ = 0;
  std::uint32_t step_ = 0;
  std::uint64_t progress_at_start_ = 0;  // When `hang_detector_` was made.
};

}  // namespace colligo::coll
