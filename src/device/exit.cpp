#include "device/exit.hpp"

#include <atomic>
#include <cstdlib>
#include <list>
#include <mutex>
#include <set>

#include "util/process.hpp"

namespace colligo::device {
namespace {

struct Actions {
  ForkGuard fork_guard;
  std::mutex mutex;  // Held while they run, so that one which is cancelled has either ended or not begun.
  std::list<std::function<void()>> list;
  std::set<const Vendor*> vendors;
};

Actions& actions() {
  static auto* const all = new Actions;
  return *all;
}

std::atomic<bool> exited = false;  // Guards no data.

void run_actions() {
  if (actions().fork_guard.forked() || exited) return;
  const std::lock_guard lock(actions().mutex);
  for (const auto& action : actions().list) {
    try {
      action();
    } catch (const std::exception&) {
      // The device has failed, and nobody is left to tell.
    }
  }
  exited = true;
}

}  // namespace

std::shared_ptr<void> before_vendor_exits(const Vendor& vendor, std::function<void()> action) {
  const std::lock_guard lock(actions().mutex);
  // Handlers run in reverse, so this one must be younger than each vendor's own.
  if (actions().vendors.insert(&vendor).second) std::atexit(run_actions);
  const auto place = actions().list.insert(actions().list.end(), std::move(action));
  const auto cancel = [place](void*) {
    const std::lock_guard guard(actions().mutex);
    actions().list.erase(place);
  };
  return {&*place, cancel};
}

bool vendors_have_exited() { return exited; }

}  // namespace colligo::device
