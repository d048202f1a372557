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
  /// Each of the methods returns a hold, which lasts until its last copy is dropped.
  using Hold = std::shared_ptr<const void>;

  static LaunchOrder& of(const Device& device);

  /// Takes a place for `group`, which is any address that stands for it. Keep it until the launch is over. It is the
  /// last place, unless `before` is the address in the hold of another.
  Hold reserve(const void* group, const void* before);

  /// Null until the first place is one of `group`'s, whose own queue orders its calls. Otherwise the group may launch,
  /// and must keep the hold until the kernel has finished.
  Hold try_launch(const void* group);

  /// For a kernel that has no place in program order, as that of a message has none. Null unless all kernels have
  /// finished. Otherwise nothing else is launched during the hold, so this kernel is neither behind nor before another.
  Hold try_launch_alone();

  /// Once a kernel has been captured in a graph, the program may launch it at any time, without telling us.
  void note_capture() { has_graphs_ = true; }
  bool has_graphs() const { return has_graphs_; }

 private:
  template <class Undo>
  Hold hold(const void* address, Undo undo);

  std::mutex mutex_;
  std::list<const void*> places_;
  int running_ = 0;
  bool exclusive_ = false;
  std::atomic<bool> has_graphs_ = false;  // Guards no data.
};

}  // namespace colligo::device
