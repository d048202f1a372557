#include "device/launch_order.hpp"

#include <algorithm>
#include <map>

namespace colligo::device {

LaunchOrder& LaunchOrder::of(const Device& device) {
  static std::mutex mutex;
  // Never destroyed: groups may outlive static objects.
  static auto* const orders = new std::map<std::pair<DeviceType, int>, LaunchOrder>;
  const std::lock_guard lock(mutex);
  return (*orders)[{device.type, device.index}];
}

/// Returns a `Hold` whose release calls `undo` under `mutex_`. The caller must not hold `mutex_`.
template <class Undo>
LaunchOrder::Hold LaunchOrder::hold(const void* address, Undo undo) {
  return {address, [this, undo](const void*) {
            const std::lock_guard lock(mutex_);
            undo();
          }};
}

LaunchOrder::Hold LaunchOrder::reserve(const void* group, const void* before) {
  std::unique_lock lock(mutex_);
  const auto is_next = [&](const void* const& place) { return &place == before; };
  const auto place = places_.insert(before != nullptr ? std::ranges::find_if(places_, is_next) : places_.end(), group);
  lock.unlock();
  return hold(&*place, [this, place] { places_.erase(place); });
}

LaunchOrder::Hold LaunchOrder::try_launch(const void* group) {
  std::unique_lock lock(mutex_);
  if (exclusive_ || places_.front() != group) return nullptr;
  ++running_;
  lock.unlock();
  return hold(this, [this] { --running_; });
}

LaunchOrder::Hold LaunchOrder::note_graphs() {
  ++groups_with_graphs_;
  return hold(this, [this] { --groups_with_graphs_; });
}

LaunchOrder::Hold LaunchOrder::try_launch_alone() {
  std::unique_lock lock(mutex_);
  if (exclusive_ || running_ > 0 || has_graphs()) return nullptr;
  exclusive_ = true;
  lock.unlock();
  return hold(this, [this] { exclusive_ = false; });
}

}  // namespace colligo::device
