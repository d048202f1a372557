#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <utility>

#include "gil_release.hpp"

namespace colligo::adapter {

/// Torch's abort hooks, through which its flight recorder writes itself to disk when a group fails.
class AbortHooks {
 public:
  using Hook = std::function<void()>;

  void add(std::int64_t id, Hook hook) {
    const std::lock_guard lock(mutex_);
    hooks_[id] = std::move(hook);
  }

  void remove(std::int64_t id) {
    const std::lock_guard lock(mutex_);
    hooks_.erase(id);
  }

  /// Runs every hook, without holding `mutex_`. A hook may take the GIL, which a caller of `remove` holds.
  void run_all() const {
    std::unique_lock lock(mutex_);
    const auto hooks = hooks_;
    lock.unlock();
    for (const auto& entry : hooks) failure_of(entry.second);
  }

 private:
  mutable std::mutex mutex_;
  std::map<std::int64_t, Hook> hooks_;
};

}  // namespace colligo::adapter
