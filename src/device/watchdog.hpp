// Waiting for a device or a vendor's library. Neither wakes a waiter, and neither has a timeout.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "device/driver.hpp"
#include "fault/comm_state.hpp"
#include "util/wait.hpp"

namespace colligo::device {

/// Waits until `ready()`, calling `check()` before each sleep. The sleeps grow, so a short copy is seen at once and a
/// long computation costs no core.
template <class Ready, class Check>
void poll_until(Ready&& ready, Check&& check) {
  using namespace std::chrono_literals;
  EventCount silent;
  Duration nap = 20us;
  wait_until(silent, {.yield = 300us}, ready, [&] {
    check();
    return nap = std::min<Duration>(nap + nap / 4, 500us);
  });
}

/// As `poll_until`, for cleaning up: gives up after a few seconds, or if `ready` throws, and then returns false.
bool poll_briefly(const std::function<bool()>& ready) noexcept;

/// Decides when to stop waiting for the device work of one collective or message, and whom to blame.
class Watchdog {
 public:
  /// The hang-detection state of one wait inside a vendor's library. Null until `check_vendor` fills it.
  using HangCheck = std::shared_ptr<struct HangCheckState>;

  /// How long device work may continue after a failure, a death or the timeout. Often it can finish without its peers.
  static constexpr Duration grace = std::chrono::seconds(1);

  /// Watches the collective that this rank is now in. `subject` names it in error messages.
  Watchdog(fault::CommState& comm_state, std::string subject, Duration timeout)
      : comm_state_(&comm_state),
        call_(comm_state.call()),
        subject_(std::move(subject)),
        timeout_(timeout),
        deadline_(timeout) {}

  /// A copy for a message, whose work needs `peer` and no other rank.
  Watchdog for_message_with(int peer) const;

  std::int64_t call() const { return call_; }
  void restart() { deadline_ = Deadline(timeout_); }

  // Call one of these while polling. Each fails the group and throws once it is time to stop waiting for...
  void check_own_device();                   ///< ...this rank's own device,
  void check_launch_order();                 ///< ...an earlier launch of this rank's in another group,
  void check_vendor(HangCheck& hang_check);  ///< ...or a vendor's work, which needs other ranks.
  /// The same as `check_vendor`, without asking whether a rank is frozen.
  void check_peers();

  /// Whether the timeout has passed, the group has failed or a needed rank has died. Thread-safe.
  bool has_cause_to_stop() const { return deadline_.passed() || comm_state_->failed() || !dead().empty(); }

  /// Waits for `event` on this rank's own device. Returns at once if `event` is null.
  void await(Driver& driver, const Event& event);

  /// Fails the group for an error from this rank's driver or vendor library, and throws. If a needed rank has died,
  /// reports that instead, as the likelier cause.
  [[noreturn]] void fail(const std::string& why);

 private:
  bool needs(int rank) const { return rank != comm_state_->rank() && peer_.value_or(rank) == rank; }
  std::vector<int> dead() const;
  void look_for_frozen_ranks(HangCheck& hang_check);

  fault::CommState* comm_state_;
  std::int64_t call_;
  std::optional<int> peer_;
  std::string subject_;
  Duration timeout_;
  Deadline deadline_;
  std::optional<Deadline> end_of_grace_;
};

}  // namespace colligo::device
