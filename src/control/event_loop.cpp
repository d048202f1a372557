// The only file that includes Asio, which is slow to compile. Asio reports readiness and timers; the callers do their
// own non-blocking I/O, so that a message is in the kernel by the time that the call which sends it returns.
#include "control/event_loop.hpp"

#include <pthread.h>

#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <colligo/error.hpp>
#include <condition_variable>
#include <mutex>

#include "util/descriptor.hpp"
#include "util/process.hpp"
#include "util/wait.hpp"

namespace colligo::control {

struct Strand::Loop {
  ~Loop() {
    io.stop();
    thread.join();
  }

  static std::shared_ptr<Loop> of_this_process() try {
    struct Current {
      std::mutex mutex;
      std::weak_ptr<Loop> loop;
    };
    static Current* const current = new Current;  // Never destroyed: threads may use it while the process exits.
    // A forked child forgets the parent's loop, and resets the mutex, which another thread may have held at the fork.
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { std::construct_at(current); });
    const std::lock_guard lock(current->mutex);
    std::shared_ptr<Loop> loop = current->loop.lock();
    if (loop) return loop;
    const StandardStreamsGuard guard;  // For Asio's descriptors.
    current->loop = loop = std::make_shared<Loop>();
    return loop;
  } catch (const std::system_error& error) {
    throw Error(std::string("cannot start the event loop: ") + error.what());
  }

  void run() {
    while (!io.stopped()) {
      try {
        io.run();
      } catch (const std::exception&) {
        std::this_thread::sleep_for(tick);  // Out of memory or the like. An action whose descriptor is ready retries.
      }
    }
  }

  asio::io_context io{1};
  asio::executor_work_guard<asio::io_context::executor_type> work{io.get_executor()};
  asio::steady_timer first_timer{io};  // Makes Asio open its own descriptors now, and not when none may be left.
  std::thread thread = start_thread("colligo-control", [this] { run(); });
};

struct Strand::State {
  std::mutex mutex;
  std::condition_variable action_ran;
  bool stopped = false;
};

Strand::Strand() : loop_(Loop::of_this_process()), state_(std::make_shared<State>()) {}

void Strand::lock() { state_->mutex.lock(); }

void Strand::unlock() { state_->mutex.unlock(); }

bool Strand::wait(const Deadline& deadline, const std::function<bool()>& done) {
  std::unique_lock lock(state_->mutex, std::adopt_lock);
  const bool result = state_->action_ran.wait_until(lock, deadline.at(), std::cref(done));
  lock.release();
  return result;
}

void Strand::stop() {
  const std::lock_guard lock(*this);
  state_->stopped = true;
}

/// Shared with Asio's pending handlers, which may outlive the event and its strand.
struct Event::State : std::enable_shared_from_this<State> {
  State(Strand& owner, std::function<void()> body)
      : strand(owner.state_), action(std::move(body)), descriptor(owner.loop_->io), timer(owner.loop_->io) {}

  /// Runs the action, if the event still exists and `is_due()`.
  template <class IsDue>
  void run(IsDue is_due) {
    std::unique_lock lock(strand->mutex);
    if (strand->stopped || destroyed || !is_due()) return;
    action();
    lock.unlock();
    strand->action_ran.notify_all();
  }

  void wait_for(asio::posix::descriptor_base::wait_type readiness) {
    descriptor.async_wait(readiness, [self = shared_from_this(), readiness, number = watches](std::error_code error) {
      self->run([&] {
        const bool watched = !error && number == self->watches;
        if (watched) self->wait_for(readiness);
        return watched;
      });
    });
  }

  std::shared_ptr<Strand::State> strand;
  std::function<void()> action;
  asio::posix::stream_descriptor descriptor;
  asio::steady_timer timer;
  int events = 0;
  unsigned watches = 0;  // Counts the watches that have ended, to recognise their handlers.
  bool destroyed = false;
};

Event::Event(Strand& strand, std::function<void()> action)
    : state_(std::make_shared<State>(strand, std::move(action))) {}

Event::~Event() {  // NOLINT(bugprone-exception-escape): cancelling a timer cannot fail.
  if (!state_) return;
  state_->destroyed = true;
  unwatch();
  state_->timer.cancel();
}

void Event::watch(pollfd interest) {
  if (interest.fd == state_->descriptor.native_handle() && interest.events == state_->events) return;
  unwatch();
  state_->descriptor.assign(interest.fd);
  state_->events = interest.events;
  if ((interest.events & POLLIN) != 0) state_->wait_for(asio::posix::descriptor_base::wait_read);
  if ((interest.events & POLLOUT) != 0) state_->wait_for(asio::posix::descriptor_base::wait_write);
}

void Event::unwatch() {
  ++state_->watches;
  state_->descriptor.release();
}

void Event::schedule(Duration delay) {
  state_->timer.expires_at(Deadline(delay).at());
  state_->timer.async_wait([state = state_](std::error_code cancelled) { state->run([&] { return !cancelled; }); });
}

void Event::notify() const {
  asio::post(state_->timer.get_executor(), [state = state_] { state->run([] { return true; }); });
}

}  // namespace colligo::control
