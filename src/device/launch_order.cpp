#include "device/launch_order.hpp"

#include <map>

namespace colligo::device {

LaunchOrder& LaunchOrder::of(const Device& device) {
  static std::mutex mutex;
  // Never destroyed: groups may outlive static objects.
  static auto* const orders = new std::map<std::pair<DeviceType, int>, LaunchOrder>;
  const std::lock_guard lock(mutex);
  return (*orders)[{device.type, device.index}];
}

/// A hold that calls `undo` under the mutex when it ends. The caller must not hold the mutex.
template <class Undo>
LaunchOrder::Hold LaunchOrder::hold(Undo undo) {
  return {this, [undo](LaunchOrder* order) {
            const std::lock_guard lock(order->mutex_);
            undo();
          }};
}

LaunchOrder::Hold LaunchOrder::reserve(const void* group) {
  std::unique_lock lock(mutex_);
  const auto place = places_.insert(places_.end(), group);
  lock.unlock();
  return hold([this, place] { places_.erase(place); });
}

LaunchOrder::Hold LaunchOrder::try_launch(const void* group) {
  std::unique_lock lock(mutex_);
  if (exclusive_ || places_.front() != group) return nullptr;
  ++running_;
  lock.unlock();
  return hold([this] { --running_; });
}

LaunchOrder::Hold LaunchOrder::try_launch_alone() {
  std::unique_lock lock(mutex_);
  if (exclusive_ || running_ > 0) return nullptr;
  exclusive_ = true;
  lock.unlock();
  return hold([this] { exclusive_ = false; });
}

}  // namespace colligo::device
