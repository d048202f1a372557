#pragma once

#include <array>

#include "device/driver.hpp"
#include "device/host_group.hpp"
#include "device/pinned_block.hpp"
#include "device/watchdog.hpp"

namespace colligo::device {

/// Runs a collective on device memory as a pipeline of collectives on pinned host memory. Each step covers the next
/// piece of every block, in one of `slots` pinned buffers. While the host works on one piece, the next is copied down
/// (device to host) and the previous one is copied up (host to device).
///
/// Reductions are element-wise, so the result is bitwise the same as that of one whole call.
class Staging {
 public:
  static constexpr std::size_t slots = 3;
  static constexpr std::size_t slot_bytes = 2 << 20;

  Staging(const HostGroup& group, Driver& driver, int index);

  /// Runs `call`, whose longest block on any rank has `longest` bytes. The ranks must have agreed on the call, and the
  /// caller's stream must have finished with its buffers. Waits for its copies to end, whether it returns or throws.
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
