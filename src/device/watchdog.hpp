// Waiting for a device or a vendor library, neither of which rings a bell or knows when to give up.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/wait.hpp"
#include "device/driver.hpp"
#include "host/link.hpp"

namespace colligo::device {

/// Waits until `ready()`, calling `check()` before each nap. Naps grow, so a short copy is seen at once and a long
/// computation costs no core.
template <class Ready, class Check>
void poll_until(Ready&& ready, Check&& check) {
  using namespace std::chrono_literals;
  Bell silent;
  Duration nap = 20us;
  wait_until(silent, {.yield = 300us}, ready, [&] {
    check();
    return nap = std::min<Duration>(nap + nap / 4, 500us);
  });
}

/// As `poll_until`, for cleaning up: gives up after a few seconds, or if `ready` throws, and then returns false.
bool poll_briefly(const std::function<bool()>& ready) noexcept;

/// Watches over one call's device work, after the ranks have agreed on it.
class Watchdog {
 public:
  /// What one wait inside a vendor's library has learnt of the other ranks. Null at first.
  using Inquiry = std::shared_ptr<struct Questions>;

  /// How long work may go on once the group has failed or a rank has died. Such work often needs nobody any more.
  static constexpr Duration grace = std::chrono::seconds(1);

  Watchdog(host::Link& link, std::string subject, Duration timeout)
      : link_(&link), call_(link.call()), subject_(std::move(subject)), timeout_(timeout), deadline_(timeout) {}

  /// These fail the group and throw, if there is no point in waiting: for this rank's own device, or for work that
  /// may need any rank.
  void check_own_device();
  void check_vendor(Inquiry& inquiry);

  /// Whether a check would at least begin the grace. Any thread may ask.
  bool troubled() const { return deadline_.passed() || link_->failed() || !dead().empty(); }

  /// Waits for this rank's own device. A null event has been reached.
  void await(Driver& driver, const Event& event);

  /// Fails the group for an error of this rank's device or library, and throws. A death, which is the likelier
  /// cause, is reported in its place.
  [[noreturn]] void fail(const std::string& why);

 private:
  std::vector<int> dead() const;
  void ask_around(Inquiry& inquiry);
  void check_trouble();

  host::Link* link_;
  std::int64_t call_;
  std::string subject_;
  Duration timeout_;
  Deadline deadline_;
  std::optional<Deadline> last_chance_;
};

}  // namespace colligo::device
