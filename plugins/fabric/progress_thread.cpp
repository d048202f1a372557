#include "fabric/progress_thread.hpp"

#include <algorithm>
#include <condition_variable>
#include <list>
#include <mutex>

#include "util/deadline.hpp"
#include "util/process.hpp"

namespace colligo::plugin {

class ProgressThread {
 public:
  static ProgressThread& instance() {
    static auto* const progress_thread =
        new ProgressThread;  // Never destroyed: a forked child has the object but not its thread.
    return *progress_thread;
  }

  void add(std::shared_ptr<ProgressHook> hook) {
    const std::lock_guard lock(mutex_);
    if (stopped_) return;
    if (!thread_.joinable()) thread_ = start_thread("colligo-fabric", [this] { run(); });
    arrivals_.push_back({std::move(hook)});
    wake_.notify_one();
  }

  void wake_up() {
    // Pairs with the store to `dozing_` in `run`: either `run` sees `progress_requested_`, or this load sees `dozing_`.
    if (!dozing_.load()) return;
    const std::lock_guard lock(mutex_);
    wake_.notify_one();
  }

  void stop() {
    {
      const std::lock_guard lock(mutex_);
      stopped_ = true;
      wake_.notify_one();
    }
    finish_thread(thread_);
  }

 private:
  static constexpr Duration shortest_pause = std::chrono::milliseconds(2);
  static constexpr Duration longest_pause = std::chrono::milliseconds(100);

  struct Entry {
    std::shared_ptr<ProgressHook> hook;
    Duration pause = shortest_pause;
    Clock::time_point due = Clock::now() + shortest_pause;
  };

  void run() {
    std::unique_lock lock(mutex_);
    const auto has_news = [&] {
      const auto is_stirred = [](const Entry& entry) { return entry.hook->progress_requested_.load(); };
      return stopped_ || !arrivals_.empty() || (dozing_ && std::ranges::any_of(entries_, is_stirred));
    };
    while (!stopped_) {
      entries_.splice(entries_.end(), arrivals_);
      lock.unlock();
      entries_.remove_if(visit);
      Duration pause = std::chrono::hours(1);
      const auto now = Clock::now();
      for (const Entry& entry : entries_) pause = std::min<Duration>(pause, entry.due - now);
      lock.lock();
      // Ask to be woken only from a long sleep, so that a busy program does not pay for wake-ups.
      dozing_.store(pause > 2 * shortest_pause);
      wake_.wait_for(lock, pause, has_news);
      dozing_.store(false);
    }
  }

  /// Runs the hook if it is due, and backs off its interval while it is idle. Returns whether the hook is finished.
  static bool visit(Entry& entry) {
    const auto now = Clock::now();
    if (entry.hook->progress_requested_.exchange(false)) {
      entry.pause = shortest_pause;
      entry.due = std::min(entry.due, now + entry.pause);
    }
    if (entry.due > now + entry.pause / 2) return false;  // A nearly due hook runs early, to save a wake-up.
    const ProgressHook::Outcome outcome = entry.hook->background_progress();
    entry.pause =
        outcome == ProgressHook::Outcome::moved ? shortest_pause : std::min(entry.pause * 3 / 2, longest_pause);
    entry.due = now + entry.pause;
    return outcome == ProgressHook::Outcome::finished;
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::list<Entry> arrivals_;
  bool stopped_ = false;
  std::atomic<bool> dozing_ = false;
  std::list<Entry> entries_;  // Used only by the progress thread.
  std::thread thread_;
};

void ProgressHook::wake_up() {
  progress_requested_.store(true);
  ProgressThread::instance().wake_up();
}

void start_background_progress(std::shared_ptr<ProgressHook> hook) { ProgressThread::instance().add(std::move(hook)); }

void stop_background_progress() { ProgressThread::instance().stop(); }

}  // namespace colligo::plugin
