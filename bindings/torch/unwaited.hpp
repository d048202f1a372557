// Tracks asynchronous calls that nobody has waited for, on behalf of `torch.cuda.synchronize()`.
//
// NCCL's backend launches an asynchronous call at once, so some scripts synchronize the device instead of waiting.
// Colligo launches a call only once the ranks have agreed on it, so synchronizing the device alone could miss it.
#pragma once

#include <c10/core/Device.h>

#include <array>
#include <atomic>
#include <colligo/work.hpp>
#include <cstdint>
#include <exception>
#include <mutex>
#include <utility>

#include "gil_release.hpp"

namespace colligo::adapter {

/// Counts a call as pending on its device while this lives.
class PendingCall {
 public:
  explicit PendingCall(c10::DeviceIndex device) : device_(device) { ++count(device_); }
  PendingCall(const PendingCall&) = delete;
  ~PendingCall() { --count(device_); }

  static bool any_on(c10::DeviceIndex device) { return count(device) > 0; }

 private:
  /// Decremented after the call's work has been enqueued. A thread that reads zero in `any_on` can therefore wait for
  /// that work by synchronizing the device.
  static std::atomic<int>& count(c10::DeviceIndex device) {
    static std::array<std::atomic<int>, 256> counts;
    return counts[static_cast<std::uint8_t>(device)];
  }

  c10::DeviceIndex device_;
};

/// Passes `failure`, if there is one, to the library, which prints the error of a dropped `Work`.
inline void print_unseen(const std::exception_ptr& failure) {
  if (!failure) return;
  colligo::Work().then([&] {
    try {
      std::rethrow_exception(failure);
    } catch (const std::exception& error) {
      throw Error(text_of(error));
    }
  });
}

/// Holds the first failure of a group's device calls until the program has seen an error. Thread-safe.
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

  /// Returns the failure that the program has not seen, if any, and marks it as seen. Falls back on `groups_error`,
  /// because a vendor's call that fails after its launch shows only as the group's error.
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
