// UCX and MPI call a send done once they have copied it, and owe a peer replies after a receive is done. What is left
// moves only inside their next call, which the program may never make. So a thread makes that call, ever more rarely.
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

  /// Called on the progress thread's thread, until it returns `finished`.
  virtual Outcome background_progress() = 0;

  /// Says that something may just have been left, so that the next progress call comes soon.
  void request_progress() {
    if (!progress_requested_.load(std::memory_order_relaxed)) wake_up();  // A stale value delays one progress call.
  }

 private:
  friend class ProgressThread;
  void wake_up();

  std::atomic<bool> progress_requested_ = false;
};

void start_background_progress(std::shared_ptr<ProgressHook> hook);

/// For the end of the process: no progress call runs after this returns.
void stop_background_progress();

}  // namespace colligo::plugin
