#include "comm/progress_engine.hpp"

#include "transport/sleeper.hpp"

namespace colligo::group {

/// While one lives, its thread moves the mail. The last to end hands what is left to the courier's own thread.
class Courier::Shift {
 public:
  explicit Shift(Courier& courier) : courier_(courier) { ++courier_.helpers_; }
  Shift(const Shift&) = delete;

  ~Shift() {
    --courier_.helpers_;
    if (!courier_.unattended()) return;
    try {
      const std::lock_guard lock(courier_.mutex_);
      if (!courier_.thread_.joinable() && !courier_.closed_) {
        courier_.thread_ = start_thread("colligo-mail", [self = courier_.shared_from_this()] { self->serve(); });
      }
      courier_.wanted_.notify_one();
    } catch (const std::exception& error) {
      courier_.link().abort(error.what());
      courier_.mailbox_.progress();
    }
  }

 private:
  Courier& courier_;
};

template <class Done, class Patience>
bool Courier::work_until(Pace pace, Done done, Patience patience) {
  // Progress starts the wait afresh, so that a long message does not put its own driver to sleep.
  const auto news = [&] { return done() || mailbox_.progress() || done(); };
  const auto longest_sleep = [&] { return std::min(patience(), mailbox_.poll_interval()); };
  for (Deadline pause(tick); !done();) {
    if (!wait_until(mailbox_.bell(), pace, news, longest_sleep)) return false;
    if (!pause.passed() || done()) continue;
    if (patience() <= Duration::zero()) return false;
    pause = Deadline(tick);
  }
  return true;
}

void Courier::submit(host::Transfer transfer, const std::shared_ptr<Completion>& completion, bool blocking) {
  const auto entry = journal::Entry::of_message(transfer.sending, transfer.buffer, transfer.peer, transfer.tag);
  const std::uint64_t id = link().failed() ? 0 : link().journal().post(link().call(), entry, blocking);
  transfer.on_end = [this, completion, id](Received received, std::exception_ptr error) {
    if (id != 0) link().journal().end(id, !error, received.source);
    completion->finish(std::move(error), received);
  };
  const Shift shift(*this);
  mailbox_.submit(std::move(transfer));
  if (blocking && !completion->done()) drive(*completion, std::nullopt);
}

bool Courier::drive(Completion& completion, std::optional<Deadline> deadline) {
  const Shift shift(*this);
  return work_until(
      pace(deadline), [&] { return completion.done(); }, [&] { return patience(deadline); });
}

void Courier::serve() {
  for (;;) {
    {
      std::unique_lock lock(mutex_);
      wanted_.wait(lock, [this] { return closed_ || unattended(); });
      if (closed_) return;
    }
    work_until(
        link().pace(), [this] { return !unattended(); }, [] { return Duration::max(); });
  }
}

void Courier::connect(std::unique_ptr<net::Channel> channel) {
  mailbox_.connect(std::move(channel));
  const Chime& stop = stop_listening_.emplace();
  listener_ = start_thread("colligo-listen", [self = shared_from_this(), &stop] { self->listen(stop); });
}

void Courier::listen(const Chime& stop) {
  for (net::Sleeper sleeper; !closed_;) {
    if (mailbox_.progress()) {
      sleeper.rouse();
    } else {
      sleeper.sleep(mailbox_.arm(), std::chrono::seconds(1), stop.get());
    }
  }
}

void Courier::close(const std::exception_ptr& error) {
  std::thread thread;
  std::thread listener;
  {
    const Shift shift(*this);
    const auto patience = [this] { return patience_to_close(); };
    mailbox_.close(error);
    work_until(
        link().pace(), [this] { return !mailbox_.receiving(); }, patience);
    // From here peers stop waiting for this rank to receive, or two that shut down would wait for each other.
    link().advance(host::Stage::closing);
    work_until(
        link().pace(), [this] { return !mailbox_.busy(); }, patience);
    link().advance(host::Stage::left);

    const std::lock_guard lock(mutex_);
    closed_ = true;
    thread = std::move(thread_);
    listener = std::move(listener_);
  }
  wanted_.notify_one();
  finish_thread(thread);
  if (stop_listening_) stop_listening_->ring();
  finish_thread(listener);
  mailbox_.disconnect();
}

}  // namespace colligo::group
