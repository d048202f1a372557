#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

#include "comm/completion.hpp"
#include "util/block_cache.hpp"
#include "util/on_demand_threads.hpp"

namespace colligo::comm {

/// Runs a group's collectives one at a time, in the same order on every rank. Thread-safe.
///
/// The thread that runs one is the runner. It is whichever gets there first: a blocking caller that finds the queue
/// empty, a thread that waits for a queued call, or a worker thread.
///
/// A callback runs at once on a rank where its call is complete, and later on another. To give its collectives the same
/// position on both, attaching it reserves a *place* in the queue. Its collectives are queued just before that place,
/// and nothing behind the place runs until the callback has ended. A binding's task holds a place in the same way.
class Queue : public Executor, public std::enable_shared_from_this<Queue> {
 public:
  using Executor::Executor;

  /// Runs `body` on this thread and returns true, if no other call is ahead of it. If the queue is empty, this
  /// allocates and locks nothing.
  template <class Body>
  bool try_run(Body body) {
    if (!try_claim()) return false;
    const RunGuard guard{*this};
    body();
    return true;
  }

  /// Queues `body`, whose outcome goes to `completion`. Waking the worker takes longer than a `brief` call does, so
  /// such a call is left for its waiter to run, or for the worker's next check, at most a `check_interval` later.
  void push(std::function<void()> body, std::shared_ptr<Completion> completion, bool brief = false);

  /// See the methods of `Group` with these names.
  std::uint64_t enqueue(std::function<void()> task, bool run_if_next);
  void run_if_next(std::uint64_t ticket);
  void leave_place();

  bool wait_and_run(Completion& completion, std::optional<Deadline> deadline) override;
  bool wait_passively(Completion& completion, std::optional<Deadline> deadline) override;
  void poll() override { run_in_background(); }  // Running a collective may block.
  void run_in_background() override;
  const Queue* order() const override { return this; }
  void reserve_place(Activation& callback, const Completion& call) override;
  void release_place(const Activation& holder) override;
  void check_place(StallState& stall) override;

  /// Whether this thread is the runner, which would wait for itself if it waited for another call.
  bool inside_collective() const { return runner_.load(std::memory_order_relaxed) == std::this_thread::get_id(); }

  /// For the runner, before it has another thread close and destroy the queue.
  void expect_close();

  /// Fails later calls with `error`, finishes the earlier ones, and ends the workers.
  void close(const std::exception_ptr& error);

 private:
  /// A collective has a body and a completion. A task has a body and a ticket, and becomes a place when it begins.
  struct Entry {
    std::function<void()> body{};
    std::shared_ptr<Completion> completion{};
    std::uint64_t ticket = 0;
    Activation* holder = nullptr;  ///< Of a place.
  };
  using Entries = std::list<Entry, BlockAllocator<Entry>>;
  using Lock = std::unique_lock<std::mutex>;

  struct RunGuard {
    Queue& queue;
    ~RunGuard() { queue.release(); }
  };

  bool claim() {
    std::thread::id nobody;
    return runner_.compare_exchange_strong(nobody, std::this_thread::get_id());
  }
  bool try_claim() {
    if (contended_) return try_claim_in_place();
    if (!claim()) return false;
    if (!contended_) return true;
    release();
    return false;
  }
  void release() {
    if (contended_) return wake_next(true);
    runner_.exchange({});
    if (contended_) wake_next(false);
  }
  bool try_claim_in_place();
  void wake_next(bool still_runner);
  bool run_next(const Completion* awaited);
  void serve();
  void report(fault::ActivityReport& report);

  // These need the mutex.
  bool has_runner() const { return runner_.load() != std::thread::id(); }
  bool available() const { return !entries_.empty() && entries_.front().holder == nullptr && !has_runner(); }
  bool is_held() const { return !entries_.empty() && entries_.front().holder != nullptr && !has_runner(); }
  Entries::iterator own_place();
  Entries::iterator insert(Entry entry);
  void erase(Entries::iterator entry);
  void need_worker();
  void wake_worker();
  void advance();
  bool run_collective(Lock& lock);
  void run_task(Lock& lock, bool on_worker);
  void run_first(Lock& lock, bool on_worker);

  std::mutex mutex_;
  std::condition_variable wanted_;  // Workers wait here for `available`.
  Entries entries_;
  BlockMap<const Activation*, Entries::iterator> places_;
  std::uint64_t last_ticket_ = 0;
  std::uint64_t progress_ = 0;  // Grows whenever a collective ends or a place is given up, while there are entries.
  // These two are sequentially consistent, and whoever changes one then reads the other. So either the runner sees that
  // it must wake another thread, or that thread sees that there is no runner.
  std::atomic<std::thread::id> runner_{};
  std::atomic<bool> contended_ = false;  // Whether there are entries, or the queue is closed. Written under the mutex.
  std::exception_ptr closed_;
  bool drained_ = false;  // Whether `close` has finished all entries. The workers then end.
  EventCount idle_;       // Notified when an entry ends after `close`.
  OnDemandThreads workers_;
  int free_workers_ = 0;      // Workers not in a task. A task may run long after it has left its place.
  bool checking_ = false;     // Whether a worker wakes by itself within a `check_interval`.
  bool brief_calls_ = false;  // Whether any came since its last check.
  std::vector<std::thread::id> busy_workers_;  // Those that run an entry, or release its owner.
  fault::ActivitySource activity_source_{comm_state().rank_map().job->registry->threads(),
                                         std::bind_front(&Queue::report, this)};
};

}  // namespace colligo::comm
