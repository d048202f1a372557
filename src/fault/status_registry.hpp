#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <mutex>

#include "fault/peer_table.hpp"
#include "util/process.hpp"

namespace colligo::host {

/// Where a rank shows its groups, its long waits and its latest error to those who ask. Thread-safe.
///
/// All the jobs of a process share one, because a wait in one may be why another hangs: torch makes a job of each
/// group. Ranks that are threads of one process have one each.
class Board {
 public:
  static std::shared_ptr<Board> of_this_process();

  /// Keeps an entry up while it lives.
  template <class Entry>
  class Pin {
   public:
    Pin(Board& board, Entry entry) : board_(board) {
      const std::lock_guard lock(board_.mutex_);
      at_ = list().insert(list().end(), std::move(entry));
    }
    ~Pin() {
      const std::lock_guard lock(board_.mutex_);
      list().erase(at_);
    }
    Pin(const Pin&) = delete;

    template <class Action>
    auto with(Action action) {
      const std::lock_guard lock(board_.mutex_);
      return action(*at_);
    }

   private:
    std::list<Entry>& list() { return std::get<std::list<Entry>>(board_.entries_); }

    Board& board_;
    typename std::list<Entry>::iterator at_;
  };

  struct JobEntry {
    std::shared_ptr<const Job> job;
    std::function<void()> on_excuse;  ///< Has someone call `tidy`.
  };

  struct GroupEntry {
    const Job* job;
    std::uint64_t key;
    std::function<health::Progress()> progress;
  };

  struct WaitEntry {
    health::Wait wait;
    bool shown = true;
    std::optional<int> rival{};  ///< The lowest member that has asked about this call since the waiter last looked.
  };

  /// The largest of this process's jobs that has all the processes of `job`.
  std::shared_ptr<const Job> widest(std::shared_ptr<const Job> job);

  /// For rank `asker` of `group`, which waits in `call`. Shows only that group, or many for group 0.
  health::Sighting show(std::uint64_t group, std::int64_t call, int asker);

  /// Tells this process's other groups why it may not come. That stands until it goes on, or for a few seconds.
  void excuse(health::Excuse excuse);
  bool excused() const { return excused_.load(std::memory_order_relaxed); }
  void go_on() {
    if (excused()) retract();
  }
  /// Retracts an excuse that has become old, and returns when to call again.
  Duration tidy();

 private:
  void retract();
  void publish(std::optional<health::Excuse> excuse);

  Origin origin_;
  const void* inherited_ = nullptr;  // The parent's board, which is left as it is.
  std::mutex publishing_;            // Taken before `mutex_`, and held while the jobs' own locks are.
  std::mutex mutex_;
  std::tuple<std::list<JobEntry>, std::list<GroupEntry>, std::list<WaitEntry>> entries_;
  std::optional<health::Excuse> excuse_;
  Deadline expiry_{Duration::zero()};
  std::atomic<bool> excused_ = false;  // Whether there is `excuse_`, to spare calls the mutex. Guards nothing.
};

}  // namespace colligo::host
