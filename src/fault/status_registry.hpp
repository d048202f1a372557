#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <mutex>

#include "fault/peer_table.hpp"
#include "util/process.hpp"

namespace colligo::fault {

/// Where a rank shows its groups, its long waits and its latest error to those who ask. Thread-safe.
///
/// All the jobs of a process share one, because a wait in one may be why another hangs: torch makes a job of each
/// group. Ranks that are threads of one process have one each.
class StatusRegistry {
 public:
  static std::shared_ptr<StatusRegistry> of_this_process();

  /// Keeps an entry up while it lives.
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
    std::function<void()> on_root_cause;  ///< Has someone call `tidy`.
  };

  struct GroupEntry {
    const PeerTable* job;
    std::uint64_t key;
    std::function<Progress()> progress;
  };

  struct WaitEntry {
    Wait wait;
    bool shown = true;
    std::optional<int> rival{};  ///< The lowest member that has asked about this call since the waiter last looked.
  };

  /// The largest of this process's jobs that has all the processes of `job`.
  std::shared_ptr<const PeerTable> widest(std::shared_ptr<const PeerTable> job);

  /// For rank `asker` of `group`, which waits in `call`. Shows only that group, or many for group 0.
  RankSnapshot show(std::uint64_t group, std::int64_t call, int asker);

  /// Tells this process's other groups why it may not come. That stands until it goes on, or for a few seconds.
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
  const void* inherited_ = nullptr;  // The parent's registry, which is left as it is.
  std::mutex publishing_;            // Taken before `mutex_`, and held while the jobs' own locks are.
  std::mutex mutex_;
  std::tuple<std::list<JobEntry>, std::list<GroupEntry>, std::list<WaitEntry>> entries_;
  std::optional<RootCause> root_cause_;
  Deadline expiry_{Duration::zero()};
  std::atomic<bool> has_root_cause_ =
      false;  // Whether there is `root_cause_`, to spare calls the mutex. Guards nothing.
};

}  // namespace colligo::fault
