#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <mutex>

#include "fault/activity_registry.hpp"
#include "fault/peer_table.hpp"
#include "util/process.hpp"

namespace colligo::fault {

/// Holds a rank's groups, long waits and latest error, from which status requests are answered. Thread-safe.
///
/// All the jobs of a process share one registry, because a wait in one job may be why another hangs: torch runs a
/// separate `init` for each group. Ranks that are threads of one process have a registry each.
class StatusRegistry {
 public:
  static std::shared_ptr<StatusRegistry> of_this_process();

  /// Adds an entry to the registry, and removes it on destruction.
  template <class Entry>
  class Registration {
   public:
    Registration(StatusRegistry& registry, Entry entry) : registry_(registry) {
      const std::lock_guard lock(registry_.mutex_);
      at_ = list().insert(list().end(), std::move(entry));
    }
    ~Registration() {
      const std::lock_guard lock(registry_.mutex_);
      list().erase(at_);
    }
    Registration(const Registration&) = delete;

    template <class Action>
    auto with(Action action) {
      const std::lock_guard lock(registry_.mutex_);
      return action(*at_);
    }

   private:
    std::list<Entry>& list() { return std::get<std::list<Entry>>(registry_.entries_); }

    StatusRegistry& registry_;
    typename std::list<Entry>::iterator at_;
  };

  struct JobEntry {
    std::shared_ptr<const PeerTable> job;
    std::function<void()> on_root_cause;  ///< Wakes the control thread, which calls `tidy`.
  };

  struct GroupEntry {
    const PeerTable* job;
    std::uint64_t key;
    std::function<Progress()> progress;
  };

  struct WaitEntry {
    Wait wait;
    bool shown = true;
    /// The lowest member that has asked about this call since the last `poll_once`.
    std::optional<int> lowest_asker{};
    // The rest is set only by a `HangDetector`.
    Duration timeout = Duration::max();
    std::uint64_t progress = 0;
    std::optional<Clock::time_point> polled{};
    std::optional<Deadlock> deadlock{};  ///< From `announce`.
  };

  /// The largest of this process's jobs that has all the processes of `job`.
  std::shared_ptr<const PeerTable> widest(std::shared_ptr<const PeerTable> job);

  /// Returns the snapshot for rank `asker` of `group`, which waits in `call`, and records `asker` in that call's
  /// entry. Includes the progress of `group` only, or of all groups up to a limit if `group` is 0.
  RankSnapshot show(std::uint64_t group, std::int64_t call, int asker);

  ActivityRegistry& threads() { return threads_; }
  /// See `ActivityRegistry::collect`.
  Activity activity(bool all_threads);
  /// Hands `deadlock` to the waits in the groups that it fails.
  void announce(const Deadlock& deadlock);

  /// Publishes an error to this process's peers in all groups, as the reason why it may skip calls or exit. The error
  /// is retracted by `go_on`, or after a few seconds.
  void publish_root_cause(RootCause root_cause);
  bool has_root_cause() const { return has_root_cause_.load(std::memory_order_relaxed); }
  void go_on() {
    if (has_root_cause()) retract();
  }
  /// Retracts a root cause that has become old, and returns when to call again.
  Duration tidy();

 private:
  void retract();
  void publish(std::optional<RootCause> root_cause);

  ForkGuard fork_guard_;
  const void* inherited_ = nullptr;  // After a fork, the parent's registry, which is never freed.
  ActivityRegistry threads_;
  std::mutex publishing_;  // Taken before `mutex_`, and before the jobs' heartbeat locks.
  std::mutex mutex_;
  std::tuple<std::list<JobEntry>, std::list<GroupEntry>, std::list<WaitEntry>> entries_;
  std::optional<RootCause> root_cause_;
  Deadline expiry_{Duration::zero()};
  // Mirrors `root_cause_.has_value()`, so that calls need not take the mutex. Guards no other data.
  std::atomic<bool> has_root_cause_ = false;
};

}  // namespace colligo::fault
