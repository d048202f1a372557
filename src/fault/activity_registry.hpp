#pragma once

#include <pthread.h>

#include <atomic>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

#include "fault/activity.hpp"
#include "util/deadline.hpp"
#include "util/digest.hpp"

namespace colligo::fault {

/// What the parts of the library that have threads or messages say about themselves.
struct ActivityReport {
  Activity activity{};
  Digest digest{};
  bool busy = false;                         ///< Some work can go on, though no thread may have begun it.
  bool shrinking = false;                    ///< A shrink is waiting. It follows its own rules, so proves no deadlock.
  std::vector<std::thread::id> runners{};    ///< The threads that are running collectives.
  std::vector<std::thread::id> callbacks{};  ///< Those that are running callbacks.
  /// Receives whose sources have all shut down. They count as stalls only if the process has no other call to wait for,
  /// since that call may be in the same `wait_any`.
  std::vector<Stall> without_source{};
};

/// Knows which of a rank's threads are blocked in the library, and finds out whether anything else in the process could
/// still make a call. Thread-safe.
class ActivityRegistry {
 public:
  /// Completes `report`, which holds the process's collectives and groups. Only with `all_threads` can the result be
  /// `quiescent`, and it may take a second call.
  Activity collect(ActivityReport report, bool all_threads);

 private:
  friend class ActivitySource;
  friend class BlockedThread;

  struct Thread {
    pid_t id;
    pthread_t handle;
    std::thread::id standard_id;
    bool in_library;  // Whether the library started it.
    bool timed;
    std::uint64_t serial;
    Duration polled;
    Duration checked{};  // The poll before that, since which the thread has checked its condition.
    std::optional<Wait> for_callback{};
  };

  /// A result of the binding's `set_thread_lister`. `handles` is empty if the lister threw.
  struct Listing {
    std::optional<std::vector<pthread_t>> handles{};
    Duration taken{};
  };

  bool has_no_other_thread(const std::list<Thread>& blocked, ActivityReport& report);

  std::mutex sources_mutex_;  // Held while the sources report. They may wait for threads that need `mutex_`.
  std::list<std::function<void(ActivityReport&)>> sources_;

  std::mutex mutex_;  // Guards the rest.
  std::list<Thread> threads_;
  std::uint64_t next_serial_ = 0;
  Listing listing_;
  bool listing_wanted_ = false;
};

/// While it exists, the control thread calls `report` whenever it collects the process's `Activity`.
class ActivitySource {
 public:
  ActivitySource(ActivityRegistry& registry, std::function<void(ActivityReport&)> report);
  ~ActivitySource();
  ActivitySource(const ActivitySource&) = delete;

 private:
  ActivityRegistry& registry_;
  std::list<std::function<void(ActivityReport&)>>::iterator at_;
};

/// Registers the calling thread as blocked in the library, while it exists.
class BlockedThread {
 public:
  /// A `timed` wait has a timeout, so it is never part of a deadlock.
  BlockedThread(ActivityRegistry& registry, bool timed);
  ~BlockedThread();
  BlockedThread(const BlockedThread&) = delete;

  /// Call before each sleep, after checking the condition, with no lock held. `for_callback` describes the wait if it
  /// needs nothing but a callback's end.
  void poll(std::optional<Wait> for_callback = {});

 private:
  ActivityRegistry& registry_;
  std::list<ActivityRegistry::Thread>::iterator at_;
};

/// The clock of `Activity::taken` and `Activity::checked`.
inline Duration activity_clock() { return Clock::now().time_since_epoch(); }

}  // namespace colligo::fault
