// What `torch.cuda.synchronize()` needs to know of the calls that nobody has waited for.
//
// NCCL's backend launches an asynchronous call at once, so scripts synchronize the device in place of waiting. Ours
// reaches the device only when the ranks have agreed, and the device alone knows nothing of it until then.
#pragma once

#include <c10/core/Device.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <utility>

namespace colligo::adapter {

/// Counts a call as pending on its device while this lives.
class PendingCall {
 public:
  explicit PendingCall(c10::DeviceIndex device) : device_(device) { ++count(device_); }
  PendingCall(const PendingCall&) = delete;
  ~PendingCall() { --count(device_); }

  static bool any_on(c10::DeviceIndex device) { return count(device) > 0; }

 private:
  /// Lowered after the call's work has been enqueued, which whoever reads zero then waits for on the device.
  static std::atomic<int>& count(c10::DeviceIndex device) {
    static std::array<std::atomic<int>, 256> counts;
    return counts[static_cast<std::uint8_t>(device)];
  }

  c10::DeviceIndex device_;
};

/// The failure of a group's device calls, until the program has been told of one. Thread-safe.
class UnseenFailure {
 public:
  void note_device_call() {
    const std::lock_guard lock(mutex_);
    unchecked_ = true;
  }

  void record(std::exception_ptr failure) {
    const std::lock_guard lock(mutex_);
    if (unchecked_ && !first_) first_ = std::move(failure);
  }

  /// What the program has not been told, if anything; it is taken to be told now. A vendor's call can fail after the
  /// host's part has succeeded, which shows only as `groups_error`.
  std::exception_ptr take(const std::exception_ptr& groups_error = nullptr) {
    const std::lock_guard lock(mutex_);
    if (!std::exchange(unchecked_, false)) return nullptr;
    return first_ ? std::exchange(first_, nullptr) : groups_error;
  }

 private:
  std::mutex mutex_;
  bool unchecked_ = false;  ///< Whether a device call has been made since the last `take`.
  std::exception_ptr first_;
};

}  // namespace colligo::adapter
