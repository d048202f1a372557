#include "comm/unseen_error.hpp"

#include <cstdlib>
#include <map>
#include <mutex>

#include "comm/completion.hpp"
#include "util/log.hpp"

namespace colligo::comm {
namespace {

struct UnseenErrors {
  ForkGuard fork_guard;
  std::mutex mutex;
  std::map<const UnseenError*, std::exception_ptr> all;
  std::string known;  // The last that was seen or printed. A group's failure ends all its calls, and is shown once.

  void print(const std::exception_ptr& error) {
    const std::string text = text_of(error);
    if (std::exchange(known, text) == text) return;
    log_warning("colligo: warning: nobody waited for a call or a callback that failed: " + text);
  }
};

std::atomic<UnseenErrors*> instance = nullptr;  // Never destroyed, since a `Work` may outlive any static object.

/// A forked child starts with none: its parent's errors are the parent's to print.
UnseenErrors& unseen_errors() {
  [[maybe_unused]] static const int registered = std::atexit([] {
    UnseenErrors& errors = unseen_errors();
    const std::lock_guard lock(errors.mutex);
    for (const auto& entry : std::exchange(errors.all, {})) errors.print(entry.second);
  });
  UnseenErrors* current = instance;
  if (current != nullptr && !current->fork_guard.forked()) return *current;
  auto fresh = std::make_unique<UnseenErrors>();
  return instance.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

}  // namespace

UnseenError::UnseenError(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const Cancelled&) {
    return;
  } catch (...) {
    UnseenErrors& errors = unseen_errors();
    const std::lock_guard lock(errors.mutex);
    errors.all.emplace(this, error);
  }
}

UnseenError::~UnseenError() {
  UnseenErrors& errors = unseen_errors();
  const std::lock_guard lock(errors.mutex);
  if (const auto own = errors.all.extract(this)) errors.print(own.mapped());
}

void UnseenError::see() const {
  UnseenErrors& errors = unseen_errors();
  const std::lock_guard lock(errors.mutex);
  if (const auto own = errors.all.extract(this)) errors.known = text_of(own.mapped());
}

}  // namespace colligo::comm
