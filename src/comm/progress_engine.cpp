#include "comm/progress_engine.hpp"

#include "transport/sleeper.hpp"
#include "util/block_cache.hpp"

namespace colligo::comm {
namespace {

/// The request of a blocking call, on its caller's stack.
class BlockingRequest final : public p2p::Request {
 public:
  using Request::Request;

  bool done() const { return done_.load(std::memory_order_acquire); }  // Pairs with the store in `complete`.

  Received result() const {
    raise_if(error);
    return received();
  }

 private:
  Next complete() override {
    done_.store(true, std::memory_order_release);
    return Next::nothing;
  }

  std::atomic<bool> done_ = false;
};

/// The request of an asynchronous call, in one block with the completion that its `Work` refers to. The `Work` may be
/// dropped before the request ends, so whichever of the two lets go last destroys it.
class AsyncRequest final : public p2p::Request {
 public:
  AsyncRequest(p2p::Transfer&& transfer, const std::weak_ptr<Executor>& executor, std::shared_ptr<const void>&& owner)
      : Request(std::move(transfer)), completion(executor, std::move(owner)) {}

  static void* operator new(std::size_t bytes) { return allocate_block(bytes); }
  static void operator delete(void* block) { free_block(block, sizeof(AsyncRequest)); }

  void let_go() {
    if (completion.let_go()) delete this;
  }

  Completion completion;

 private:
  Next complete() override {
    if (!error && completion.try_publish_and_let_go(received())) return Next::nothing;
    completion.publish(std::move(error), received());
    return Next::release;
  }

  void release() override {
    completion.start_callbacks();
    let_go();
  }
};

}  // namespace

std::shared_ptr<ProgressEngine> ProgressEngine::create(const std::shared_ptr<fault::CommState>& comm_state,
                                                       std::shared_ptr<Callbacks> callbacks) {
  std::shared_ptr<ProgressEngine> engine(new ProgressEngine(comm_state, std::move(callbacks)));
  engine->self_ = engine;
  return engine;
}

/// Calls `progress` until `done()`. `time_left` is as for `wait_until`, and is also called once a tick while data
/// moves.
template <class Done, class TimeLeft>
bool ProgressEngine::progress_until(SpinPolicy spin_policy, bool is_user_thread, Done done, TimeLeft time_left) {
  constexpr int polls_before_asking = 1024;  // Some tens of microseconds.
  constexpr int rounds_between_clock_reads = 16;
  int idle_polls = 0;
  // Progress restarts the spin phase, so a thread that is copying a long message stays awake.
  const auto poll_once = [&] {
    if (is_user_thread)
      waiter_polls_.store(waiter_polls_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    if (messages_.progress() || done()) return true;
    if (++idle_polls == polls_before_asking) messages_.ask_peers_for_progress();
    return false;
  };
  const auto check = [&](bool about_to_sleep) {
    const Duration left = time_left(about_to_sleep);
    if (about_to_sleep && std::exchange(idle_polls, polls_before_asking) < polls_before_asking) {
      messages_.ask_peers_for_progress();
    }
    messages_.check_requests(is_user_thread || sleeping_waiters_ > 0 || passive_waiters > 0);
    return std::min(left, messages_.poll_interval());
  };

  std::optional<Deadline> next_check;
  for (unsigned round = 1; !done(); ++round, idle_polls = 0) {
    if (!wait_until(messages_.wakeup(), spin_policy, poll_once, [&] { return check(true); })) return false;
    if (round % rounds_between_clock_reads != 0 || (next_check && !next_check->passed())) continue;
    if (check(false) <= Duration::zero()) return done();
    next_check.emplace(tick);
  }
  return true;
}

/// For an application thread. Once it sleeps it seldom raises `waiter_polls_`, so it counts itself in
/// `sleeping_waiters_`.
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
  return progress_until(spin_policy, true, done, [&](bool about_to_sleep) {
    if (about_to_sleep && !std::exchange(sleeper.counted, true)) ++sleeping_waiters_;
    return time_left();
  });
}

/// Aborts the group. On return the engine has let go of every request, such as those on this thread's stack.
void ProgressEngine::end_all_requests(const std::string& reason) {
  comm_state().abort(reason);
  messages_.progress();
}

template <class Post, class Done>
void ProgressEngine::run_blocking(Post post, Done done) {
  try {
    post();
    if (!done()) wait(comm_state().spin_policy(), done, [this] { return time_left(std::nullopt); });
  } catch (...) {
    end_all_requests("interrupted");
    throw;
  }
}

Received ProgressEngine::run(p2p::Transfer&& transfer) {
  if (transfer.sending() && messages_.try_send(transfer, true)) return {};
  BlockingRequest request(std::move(transfer));
  run_blocking([&] { messages_.post(request, true); }, [&] { return request.done(); });
  return request.result();
}

Received ProgressEngine::run(p2p::Transfer&& send, p2p::Transfer&& recv) {
  std::optional<BlockingRequest> sending;
  BlockingRequest receiving(std::move(recv));
  const auto post = [&] {
    if (!messages_.try_send(send, true)) messages_.post(sending.emplace(std::move(send)), true);
    messages_.post(receiving, true);
  };
  run_blocking(post, [&] { return receiving.done() && (receiving.error || !sending || sending->done()); });
  // If the peer's recv has been refused too, neither send would ever end.
  if (receiving.error) end_all_requests(text_of(receiving.error));
  const Received received = receiving.result();
  if (sending) sending->result();
  return received;
}

std::shared_ptr<Completion> ProgressEngine::start(p2p::Transfer&& transfer, std::shared_ptr<const void>&& owner) {
  if (transfer.sending() && messages_.try_send(transfer, false)) return nullptr;
  const bool on_device = transfer.device != nullptr;
  auto* const request = new AsyncRequest(std::move(transfer), self_, std::move(owner));
  std::shared_ptr<Completion> completion(
      &request->completion, [request](Completion*) { request->let_go(); }, BlockAllocator<Completion>());
  messages_.post(*request, false);
  if (!completion->done()) on_device ? run_in_background() : activate_thread();
  return completion;
}

bool ProgressEngine::wait_and_run(Completion& completion, std::optional<Deadline> deadline) {
  return wait(
      spin_policy(deadline), [&] { return completion.done(); }, [&] { return time_left(deadline); });
}

void ProgressEngine::poll() {
  if (messages_.try_progress()) run_in_background();
}

void ProgressEngine::run_in_background() {
  take_over_now_ = true;
  activate_thread();
  messages_.progress_wanted().notify();
}

/// Starts the progress thread or unparks it, unless it is active already.
void ProgressEngine::activate_thread() {
  if (thread_active_ || thread_active_.exchange(true)) return;
  try {
    const std::lock_guard lock(mutex_);
    if (!thread_.running() && !closed_) thread_.start("colligo-p2p", [self = shared_from_this()] { self->serve(); });
    unparked_.notify();
  } catch (const std::exception& error) {
    end_all_requests(error.what());
  }
}

/// Sleeps until a request needs the progress thread, which may be at once. Returns false if the thread is to end.
bool ProgressEngine::park() {
  thread_active_ = false;
  if (sleeping_waiters_ == 0 && messages_.has_pending()) thread_active_ = true;
  for (const Deadline idle(OnDemandThread::idle_limit);;) {
    const std::uint32_t ticket = unparked_.arm();
    std::unique_lock lock(mutex_);
    if (thread_active_ || closed_) return !closed_;
    if (idle.passed()) return thread_.retire(), false;
    lock.unlock();
    unparked_.sleep(ticket, idle.left());
  }
}

void ProgressEngine::serve() {
  EventCount& progress_wanted = messages_.progress_wanted();
  while (!closed_) {
    const std::uint32_t polls = waiter_polls_.load(std::memory_order_relaxed);
    const auto nobody_waited = [&](std::uint32_t since) {
      return waiter_polls_.load(std::memory_order_relaxed) == since;
    };
    const std::uint32_t ticket = progress_wanted.arm();
    if (!take_over_now_ && !closed_) progress_wanted.sleep(ticket, check_interval);
    const bool asked = take_over_now_.exchange(false) || progress_wanted.arm() != ticket;

    if (sleeping_waiters_ > 0 || (!messages_.busy() && nobody_waited(polls))) {
      if (!park()) return;
    } else if (asked || nobody_waited(polls)) {
      const auto can_stop = [&, since = waiter_polls_.load(std::memory_order_relaxed)] {
        return !messages_.busy() || !nobody_waited(since) || sleeping_waiters_ > 0;
      };
      progress_until(comm_state().spin_policy(), false, can_stop, [](bool) { return Duration::max(); });
    } else if (messages_.busy()) {
      messages_.check_requests(false);  // Short waits never check for timeouts and lost ranks.
    }
  }
}

void ProgressEngine::connect(std::unique_ptr<transport::Transport> transport) {
  messages_.connect(std::move(transport));
  const EventFd& stop = stop_listening_.emplace();
  listener_ = start_thread("colligo-listen", [self = shared_from_this(), &stop] { self->listen(stop); });
}

void ProgressEngine::listen(const EventFd& stop) {
  for (transport::Sleeper sleeper; !closed_;) {
    if (messages_.progress()) {
      sleeper.wake_up();
    } else {
      sleeper.sleep(messages_.arm(), std::chrono::seconds(1), stop.get());
    }
  }
}

void ProgressEngine::close(const std::exception_ptr& error) {
  const auto finish = [this](bool receives_only) {
    wait(
        comm_state().spin_policy(), [&] { return !messages_.has_pending(receives_only); },
        [this] { return time_left_to_close(); });
  };
  messages_.close(error);
  finish(true);
  // From here peers stop waiting for this rank to receive, or two that shut down would wait for each other.
  comm_state().advance(shm::Stage::closing);
  finish(false);
  comm_state().advance(shm::Stage::left);

  std::unique_lock lock(mutex_);
  closed_ = true;
  std::thread thread = thread_.release();
  std::thread listener = std::move(listener_);
  lock.unlock();
  unparked_.notify();
  messages_.progress_wanted().notify();
  finish_thread(thread);
  if (stop_listening_) stop_listening_->notify();
  finish_thread(listener);
  messages_.disconnect();
}

}  // namespace colligo::comm
