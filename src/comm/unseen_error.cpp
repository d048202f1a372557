#include "comm/unseen_error.hpp"

#include <cstdlib>
#include <map>
#include <mutex>

#include "comm/completion.hpp"
#include "util/log.hpp"

namespace colligo::comm {
namespace {

template <class Type>
bool is_a(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const Type&) {
    return true;
  } catch (...) {
    return false;
  }
}

struct UnseenErrors {
  ForkGuard fork_guard;
  std::mutex mutex;
  std::map<const UnseenError*, std::exception_ptr> all;
  // A group's failure ends all its calls, but should be shown once. So remember the last error printed and the last one
  // that the program saw.
  std::string printed;
  std::string seen;

  void print(const std::exception_ptr& error) {
    const std::string text = text_of(error);
    if (text == seen || std::exchange(printed, text) == text) return;
    log_warning("colligo: warning: nobody waited for a call or a callback that failed: " + text);
  }
};

std::atomic<UnseenErrors*> instance = nullptr;  // Never destroyed, since a `Work` may outlive any static object.

/// Whether the ranks' exits could have caused `error`. It is not printed at exit, because another thread may be about
/// to wait for the call.
bool may_come_from_exit(const std::exception_ptr& error) { return is_a<Aborted>(error) || is_a<PeerLost>(error); }

/// A forked child starts with none: its parent's errors are the parent's to print.
UnseenErrors& unseen_errors() {
  [[maybe_unused]] static const int registered = std::atexit([] {
    UnseenErrors& errors = unseen_errors();
    const std::lock_guard lock(errors.mutex);
    for (const auto& entry : std::exchange(errors.all, {})) {
      if (!may_come_from_exit(entry.second)) errors.print(entry.second);
    }
  });
  UnseenErrors* current = instance;
  if (current != nullptr && !current->fork_guard.forked()) return *current;
  auto fresh = std::make_unique<UnseenErrors>();
  return instance.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

}  // namespace

bool is_cancellation(const std::exception_ptr& error) { return error && is_a<Cancelled>(error); }

UnseenError::UnseenError(const std::exception_ptr& error) {
  if (is_cancellation(error)) return;
  UnseenErrors& errors = unseen_errors();
  const std::lock_guard lock(errors.mutex);
  errors.all.emplace(this, error);
  errors.seen.clear();  // It may have been seen only by a callback that passes it on to this one.
}

UnseenError::~UnseenError() {
  UnseenErrors& errors = unseen_errors();
  const std::lock_guard lock(errors.mutex);
  if (const auto own = errors.all.extract(this)) errors.print(own.mapped());
}

void UnseenError::see() const {
  UnseenErrors& errors = unseen_errors();
  const std::lock_guard lock(errors.mutex);
  if (const auto own = errors.all.extract(this)) errors.seen = text_of(own.mapped());
}

}  // namespace colligo::comm
