#pragma once

#include <atomic>
#include <colligo/device.hpp>
#include <list>
#include <memory>
#include <mutex>

namespace colligo::device {

/// The order in which this process launches a vendor's kernels on one device, across all groups. Thread-safe.
///
/// Such a kernel runs until its peers' kernels have run, and may hold up every kernel that is launched after it. So
/// two ranks that launch A then B, and B then A, can deadlock. Groups agree on their calls independently and at
/// their own pace, so each call reserves a place when the program makes it, and is launched when that place is first.
class LaunchOrder {
 public:
  /// A token that keeps a reservation or a permission to launch, until its last copy is released.
  using Hold = std::shared_ptr<const void>;

  static LaunchOrder& of(const Device& device);

  /// Reserves a place for `group`, which is any address that identifies the group. Keep the hold until the launch has
  /// returned. The place is last in the order, or just before the reservation whose `Hold::get()` is `before`.
  Hold reserve(const void* group, const void* before);

  /// Returns permission to launch if the first place belongs to `group` and no kernel runs alone, and otherwise null.
  /// The group's own queue orders its calls. Keep the hold until the kernel has finished.
  Hold try_launch(const void* group);

  /// Returns exclusive permission to launch, for a kernel that has no place in program order, such as a message's.
  /// Returns null if any kernel is unfinished, or if `has_graphs()`. Nothing else is launched during the hold, so this
  /// kernel cannot block another or be blocked by one.
  Hold try_launch_alone();

  /// Records that a kernel has been captured in a graph. The program may then replay it at any time, outside this
  /// order.
  Hold note_graphs();
  bool has_graphs() const { return groups_with_graphs_ > 0; }

 private:
  template <class Undo>
  Hold hold(const void* address, Undo undo);

  std::mutex mutex_;
  std::list<const void*> places_;
  int running_ = 0;
  bool exclusive_ = false;
  std::atomic<int> groups_with_graphs_ = 0;  // Guards no data.
};

}  // namespace colligo::device
