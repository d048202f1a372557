// Process-level helpers: fork detection, the library's threads, the host name and random tokens.
#pragma once

#include <functional>
#include <string>
#include <thread>

namespace colligo {

/// Detects use after fork: `forked()` is true in a child forked since construction. A child inherits objects but not
/// their threads or mappings, so it must neither use nor destroy them.
class ForkGuard {
 public:
  bool forked() const { return generation_ != forks; }

 private:
  static unsigned forks;  // Written only in a new child, while it has one thread.
  static const int fork_handler;
  unsigned generation_ = forks;
};

/// Starts a named thread that blocks all signals but faults, so that the caller's handlers run on the caller's threads.
std::thread start_thread(const char* name, std::function<void()> body);

/// Whether this thread came from `start_thread`.
bool on_library_thread();

/// Joins `thread` if it was started. If called on `thread` itself, as when it destroys its owner, detaches it instead.
void finish_thread(std::thread& thread);

std::string host_name();

/// 128 bits from the kernel's generator, as 32 hexadecimal digits.
std::string random_token();

}  // namespace colligo
