#include "comm/progress_engine.hpp"

#include <colligo/error.hpp>

#include "comm/completion.hpp"
#include "transport/sleeper.hpp"

namespace colligo::comm {

void ProgressEngine::open(Context& context) {
  const std::lock_guard lock(mutex_);
  if (stopped_) throw Aborted("colligo: all of the job's groups have been shut down");
  if (!thread_.joinable()) thread_ = start_thread("colligo-p2p", [self = shared_from_this()] { self->serve(); });
  messages_.open(context);
  ++open_contexts_;
}

void ProgressEngine::close(Context& context) {
  messages_.close(context);
  std::unique_lock lock(mutex_);
  if (--open_contexts_ > 0) return;
  stopped_ = true;
  lock.unlock();
  messages_.wakeups().unparked.notify();
  messages_.wakeups().progress_wanted.notify();
  finish_thread(thread_);
  if (stop_listening_) stop_listening_->notify();
  finish_thread(listener_);
  messages_.disconnect();
}

void ProgressEngine::run_in_background() {
  take_over_now_ = true;
  activate_thread();
  messages_.wakeups().progress_wanted.notify();
}

/// Sleeps until a request needs the progress thread, which may be at once.
void ProgressEngine::park() {
  thread_active_ = false;
  if (sleeping_waiters_ == 0 && messages_.has_pending()) thread_active_ = true;
  EventCount& unparked = messages_.wakeups().unparked;
  for (;;) {
    const std::uint32_t ticket = unparked.arm();
    if (thread_active_ || stopped_) return;
    // A sender may be waiting for room, in a ring that is full of other groups' messages.
    if (!messages_.progress()) unparked.sleep(ticket, std::chrono::hours(24));
  }
}

void ProgressEngine::serve() {
  EventCount& progress_wanted = messages_.wakeups().progress_wanted;
  for (park(); !stopped_;) {
    const std::uint32_t polls = waiter_polls_.load(std::memory_order_relaxed);
    const auto nobody_waited = [&](std::uint32_t since) {
      return waiter_polls_.load(std::memory_order_relaxed) == since;
    };
    const std::uint32_t ticket = progress_wanted.arm();
    if (!take_over_now_ && !stopped_) progress_wanted.sleep(ticket, Executor::check_interval);
    const bool asked = take_over_now_.exchange(false) || progress_wanted.arm() != ticket;

    if (sleeping_waiters_ > 0 || (!messages_.busy() && nobody_waited(polls))) {
      park();
    } else if (asked || nobody_waited(polls)) {
      const auto can_stop = [&, since = waiter_polls_.load(std::memory_order_relaxed)] {
        return !messages_.busy() || !nobody_waited(since) || sleeping_waiters_ > 0;
      };
      const SpinPolicy spin_policy{.spin = spin_.load(std::memory_order_relaxed)};
      progress_until(false, spin_policy, can_stop, [](bool) { return Duration::max(); });
    } else if (messages_.busy()) {
      messages_.check_requests();  // Checks timeouts and lost ranks, which short waits never do.
    }
  }
}

void ProgressEngine::connect(std::unique_ptr<transport::Transport> transport) {
  messages_.connect(std::move(transport));
  const std::lock_guard lock(mutex_);
  const EventFd& stop = stop_listening_.emplace();
  listener_ = start_thread("colligo-listen", [self = shared_from_this(), &stop] { self->listen(stop); });
}

void ProgressEngine::listen(const EventFd& stop) {
  for (transport::Sleeper sleeper; !stopped_;) {
    if (messages_.progress()) {
      sleeper.wake_up();
    } else {
      sleeper.sleep(messages_.arm(), std::chrono::seconds(1), stop.get());
    }
  }
}

}  // namespace colligo::comm
