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
  std::mutex mutex;  // Held while the actions run, so that cancelling one never races with running it.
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
      // The device has failed, and at exit there is no caller to report that to.
    }
  }
  exited = true;
}

}  // namespace

std::shared_ptr<void> before_vendor_exits(const Vendor& vendor, std::function<void()> action) {
  const std::lock_guard lock(actions().mutex);
  // Register again for each new vendor. Exit handlers run in reverse order, so `run_actions` then precedes the
  // vendor's.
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
