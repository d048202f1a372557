// A background thread that calls the progress functions of UCX and MPI, at intervals that grow while they are idle.
// Both libraries complete a send once they have copied it, and may still have replies to send after a receive
// completes. That work advances only inside a later library call, which the program may never make.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>

namespace colligo::plugin {

class ProgressHook {
 public:
  enum class Outcome : std::uint8_t { idle, moved, finished };

  virtual ~ProgressHook() = default;

  /// Called repeatedly on the progress thread, until it returns `finished`.
  virtual Outcome background_progress() = 0;

  /// Schedules `background_progress` soon. Call after an operation that may have left work inside the library.
  void request_progress() {
    if (!progress_requested_.load(std::memory_order_relaxed)) wake_up();  // A stale value delays one progress call.
  }

 private:
  friend class ProgressThread;
  void wake_up();

  std::atomic<bool> progress_requested_ = false;
};

void start_background_progress(std::shared_ptr<ProgressHook> hook);

/// Stops the thread at process exit. No hook runs after this returns.
void stop_background_progress();

}  // namespace colligo::plugin
