#pragma once

#include <array>

#include "device/driver.hpp"
#include "device/host_group.hpp"
#include "device/pinned_block.hpp"
#include "device/watchdog.hpp"

namespace colligo::device {

/// Carries out calls on one device's memory as a series of calls on pinned host memory, each of which covers the
/// next piece of every block. While the host works on one piece, the next comes down and the last goes up.
///
/// Reductions are element-wise, so the pieces change no bit of the result.
class Staging {
 public:
  static constexpr std::size_t slots = 3;
  static constexpr std::size_t slot_bytes = 2 << 20;

  Staging(const HostGroup& group, Driver& driver, int index);

  /// The ranks have agreed on `call`, whose longest block on any rank has `longest` bytes, and the caller's stream
  /// has finished with its buffers. Whether this returns or throws, no copy is under way any more.
  void run(const Call& call, std::size_t longest, Watchdog& watchdog);

 private:
  class Plan;

  void pipeline(Plan& plan, Watchdog& watchdog);
  Device stream(const std::shared_ptr<void>& handle) const { return {.index = index_, .stream = handle.get()}; }

  const HostGroup& group_;
  Driver& driver_;
  int index_;
  std::shared_ptr<void> down_;  // A stream for each direction, so that the two overlap.
  std::shared_ptr<void> up_;
  PinnedBlock memory_;
};

}  // namespace colligo::device
