#include "comm/progress_engine.hpp"

#include "transport/sleeper.hpp"

namespace colligo::comm {

/// While one lives, its thread moves the mail. The last to end hands what is left to the progress engine's own thread.
class ProgressEngine::Shift {
 public:
  explicit Shift(ProgressEngine& progress_engine) : progress_engine_(progress_engine) { ++progress_engine_.helpers_; }
  Shift(const Shift&) = delete;

  ~Shift() {
    --progress_engine_.helpers_;
    if (!progress_engine_.unattended()) return;
    try {
      const std::lock_guard lock(progress_engine_.mutex_);
      if (!progress_engine_.thread_.joinable() && !progress_engine_.closed_) {
        progress_engine_.thread_ =
            start_thread("colligo-p2p", [self = progress_engine_.shared_from_this()] { self->serve(); });
      }
      progress_engine_.wanted_.notify_one();
    } catch (const std::exception& error) {
      progress_engine_.comm_state().abort(error.what());
      progress_engine_.message_engine_.progress();
    }
  }

 private:
  ProgressEngine& progress_engine_;
};

template <class Done, class TimeLeft>
bool ProgressEngine::work_until(SpinPolicy spin_policy, Done done, TimeLeft time_left) {
  // Progress starts the wait afresh, so that a long message does not put its own driver to sleep.
  const auto news = [&] { return done() || message_engine_.progress() || done(); };
  const auto longest_sleep = [&] { return std::min(time_left(), message_engine_.poll_interval()); };
  for (Deadline pause(tick); !done();) {
    if (!wait_until(message_engine_.wakeup(), spin_policy, news, longest_sleep)) return false;
    if (!pause.passed() || done()) continue;
    if (time_left() <= Duration::zero()) return false;
    pause = Deadline(tick);
  }
  return true;
}

void ProgressEngine::submit(p2p::Transfer transfer, const std::shared_ptr<Completion>& completion, bool blocking) {
  const auto entry = trace::Entry::of_message(transfer.sending, transfer.buffer, transfer.peer, transfer.tag);
  const std::uint64_t id =
      comm_state().failed() ? 0 : comm_state().recorder().post(comm_state().call(), entry, blocking);
  transfer.on_end = [this, completion, id](Received received, std::exception_ptr error) {
    if (id != 0) comm_state().recorder().end(id, !error, received.source);
    completion->finish(std::move(error), received);
  };
  const Shift shift(*this);
  message_engine_.submit(std::move(transfer));
  if (blocking && !completion->done()) drive(*completion, std::nullopt);
}

bool ProgressEngine::drive(Completion& completion, std::optional<Deadline> deadline) {
  const Shift shift(*this);
  return work_until(
      spin_policy(deadline), [&] { return completion.done(); }, [&] { return time_left(deadline); });
}

void ProgressEngine::serve() {
  for (;;) {
    {
      std::unique_lock lock(mutex_);
      wanted_.wait(lock, [this] { return closed_ || unattended(); });
      if (closed_) return;
    }
    work_until(
        comm_state().spin_policy(), [this] { return !unattended(); }, [] { return Duration::max(); });
  }
}

void ProgressEngine::connect(std::unique_ptr<transport::Transport> transport) {
  message_engine_.connect(std::move(transport));
  const EventFd& stop = stop_listening_.emplace();
  listener_ = start_thread("colligo-listen", [self = shared_from_this(), &stop] { self->listen(stop); });
}

void ProgressEngine::listen(const EventFd& stop) {
  for (transport::Sleeper sleeper; !closed_;) {
    if (message_engine_.progress()) {
      sleeper.wake_up();
    } else {
      sleeper.sleep(message_engine_.arm(), std::chrono::seconds(1), stop.get());
    }
  }
}

void ProgressEngine::close(const std::exception_ptr& error) {
  std::thread thread;
  std::thread listener;
  {
    const Shift shift(*this);
    const auto time_left = [this] { return time_left_to_close(); };
    message_engine_.close(error);
    work_until(
        comm_state().spin_policy(), [this] { return !message_engine_.receiving(); }, time_left);
    // From here peers stop waiting for this rank to receive, or two that shut down would wait for each other.
    comm_state().advance(shm::Stage::closing);
    work_until(
        comm_state().spin_policy(), [this] { return !message_engine_.busy(); }, time_left);
    comm_state().advance(shm::Stage::left);

    const std::lock_guard lock(mutex_);
    closed_ = true;
    thread = std::move(thread_);
    listener = std::move(listener_);
  }
  wanted_.notify_one();
  finish_thread(thread);
  if (stop_listening_) stop_listening_->notify();
  finish_thread(listener);
  message_engine_.disconnect();
}

}  // namespace colligo::comm
