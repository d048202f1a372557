// UCX and MPI call a send done once they have copied it, and owe a peer replies after a receive is done. What is left
// moves only inside their next call, which the program may never make. So a thread makes that call, ever more rarely.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>

namespace colligo::plugin {

class Chore {
 public:
  enum class Outcome : std::uint8_t { idle, moved, finished };

  virtual ~Chore() = default;

  /// Called on the sweeper's thread, until it returns `finished`.
  virtual Outcome sweep() = 0;

  /// Says that something may just have been left, so that the next sweep comes soon.
  void stir() {
    if (!stirred_.load(std::memory_order_relaxed)) rouse();  // A stale value delays one sweep.
  }

 private:
  friend class Sweeper;
  void rouse();

  std::atomic<bool> stirred_ = false;
};

void start_sweeping(std::shared_ptr<Chore> chore);

/// For the end of the process: no sweep runs after this returns.
void stop_sweeping();

}  // namespace colligo::plugin
