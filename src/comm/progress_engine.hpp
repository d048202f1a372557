#pragma once

#include <mutex>
#include <thread>

#include "p2p/message_engine.hpp"
#include "util/event_fd.hpp"

namespace colligo::comm {

/// Keeps the sends and receives of all of a job's groups moving. Thread-safe.
///
/// A thread that waits for a request, or tests one, moves them all. Most programs do so soon after posting, and waking
/// another thread would cost more than the message. So the progress thread only checks once a millisecond. It takes
/// over when requests are pending and nobody has waited since its last check, when a peer asks for progress, and when a
/// callback is registered. With no request pending it is parked, and wakes only to empty a ring that is full.
class ProgressEngine : public std::enable_shared_from_this<ProgressEngine> {
 public:
  using Context = p2p::MessageEngine::GroupContext;

  ProgressEngine(const fault::PeerTable& job, shm::Segment rings) : messages_(job, std::move(rings)) {}

  p2p::MessageEngine& messages() { return messages_; }

  /// The threads and the network run from the first `open` until every context has been closed. After that, `open`
  /// throws Aborted.
  void open(Context& context);
  void close(Context& context);

  /// For a job that spans hosts, before the first request. Another thread then listens to `transport`, since packets
  /// from the network notify no event count.
  void connect(std::unique_ptr<transport::Transport> transport);

  /// Sets how long the progress thread spins.
  void set_spin(Duration spin) { spin_.store(spin, std::memory_order_relaxed); }

  /// Polls up to 64 times, or once if ranks outnumber cores, and returns `done()`. Most waits end here, and so need
  /// none of the state of `wait`.
  template <class Done>
  bool spin(const fault::CommState& comm_state, Done done) {
    constexpr int most_polls = 64;
    for (int polls = comm_state.is_oversubscribed() ? 1 : most_polls; !done(); --polls) {
      if (polls == 0) return false;
      if (!poll_as_waiter()) relax();
    }
    return true;
  }

  /// Moves messages until `done()`, on a thread that waits for requests. `time_left` is as for
  /// `wait_until`, and is also called once a tick while data moves.
  template <class Done, class TimeLeft>
  [[gnu::noinline]] bool wait(SpinPolicy spin_policy, Done done, TimeLeft time_left);

  /// Unparks the progress thread. Call it after posting a request that nobody may wait for.
  void activate_thread() {
    if (!thread_active_ && !thread_active_.exchange(true)) messages_.wakeups().unparked.notify();
  }
  /// Has the progress thread take over at once.
  void run_in_background();

 private:
  template <class Done, class TimeLeft>
  bool progress_until(bool is_waiter, SpinPolicy spin_policy, Done done, TimeLeft time_left);

  bool poll_as_waiter() {
    waiter_polls_.store(waiter_polls_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    return messages_.progress();
  }

  void park();
  void serve();
  void listen(const EventFd& stop);

  p2p::MessageEngine messages_;

  std::atomic<Duration> spin_{};  // Relaxed: it guards no data.
  /// Grows whenever a waiting thread polls. Relaxed, and an increment may be lost: the thread only asks if it changed.
  std::atomic<std::uint32_t> waiter_polls_ = 0;
  // The next three are sequentially consistent. The progress thread clears `thread_active_` and then reads
  // `sleeping_waiters_` and the pending requests. Other threads change those and then read `thread_active_`. So one
  // side always sees the other.
  std::atomic<int> sleeping_waiters_ = 0;    // Waiting threads that have begun to sleep between their polls.
  std::atomic<bool> thread_active_ = false;  // Whether the progress thread is not parked.
  std::atomic<bool> take_over_now_ = false;  // Whether it is to take over at once.

  std::mutex mutex_;                   // Guards the rest.
  std::atomic<bool> stopped_ = false;  // Set before the threads are woken.
  int open_contexts_ = 0;
  std::thread thread_;
  std::optional<EventFd> stop_listening_;
  std::thread listener_;
};

/// `is_waiter` is false on the progress thread.
template <class Done, class TimeLeft>
bool ProgressEngine::progress_until(bool is_waiter, SpinPolicy spin_policy, Done done, TimeLeft time_left) {
  constexpr int polls_before_asking = 1024;  // Some tens of microseconds.
  constexpr int rounds_between_clock_reads = 16;
  int idle_polls = 0;
  // Progress restarts the spin phase, so a thread that is copying a long message stays awake.
  const auto poll_once = [&] {
    if ((is_waiter ? poll_as_waiter() : messages_.progress()) || done()) return true;
    if (++idle_polls == polls_before_asking) messages_.ask_peers_for_progress();
    return false;
  };
  const auto check = [&](bool about_to_sleep) {
    const Duration left = time_left(about_to_sleep);
    if (about_to_sleep && std::exchange(idle_polls, polls_before_asking) < polls_before_asking) {
      messages_.ask_peers_for_progress();
    }
    messages_.check_requests();
    return std::min(left, messages_.poll_interval());
  };

  std::optional<Deadline> next_check;
  for (unsigned round = 1; !done(); ++round, idle_polls = 0) {
    if (!wait_until(messages_.wakeups().packets, spin_policy, poll_once, [&] { return check(true); })) return false;
    if (round % rounds_between_clock_reads != 0 || (next_check && !next_check->passed())) continue;
    if (check(false) <= Duration::zero()) return done();
    next_check.emplace(tick);
  }
  return true;
}

/// Once the waiter sleeps it seldom raises `waiter_polls_`, so it counts itself in `sleeping_waiters_`.
template <class Done, class TimeLeft>
bool ProgressEngine::wait(SpinPolicy spin_policy, Done done, TimeLeft time_left) {
  struct SleepGuard {
    ProgressEngine& engine;
    bool counted = false;

    ~SleepGuard() {
      if (!counted) return;
      --engine.sleeping_waiters_;
      if (engine.messages_.has_pending()) engine.activate_thread();
    }
  } sleeper{*this};
  return progress_until(true, spin_policy, done, [&](bool about_to_sleep) {
    if (about_to_sleep && !std::exchange(sleeper.counted, true)) ++sleeping_waiters_;
    return time_left();
  });
}

}  // namespace colligo::comm
