#include "comm/queue.hpp"

#include <colligo/error.hpp>

namespace colligo::comm {

/// Makes the runner give up the queue under the mutex. Otherwise the closing thread could see that there is no runner,
/// and destroy the queue while `release` still reads it.
void Queue::expect_close() {
  const std::lock_guard lock(mutex_);
  contended_ = true;
}

void Queue::wake_next(bool still_runner) {
  const std::lock_guard lock(mutex_);
  if (still_runner) runner_ = std::thread::id();
  if (!tasks_.empty()) wanted_.notify_one();
  if (closed_) idle_.notify();
}

void Queue::push(std::function<void()> body, std::shared_ptr<Completion> completion, bool brief) {
  std::unique_lock lock(mutex_);
  if (closed_) {
    lock.unlock();
    completion->finish(comm_state().failed() ? comm_state().error() : closed_);
    return;
  }
  try {
    if (!worker_.running()) worker_.start("colligo-work", [self = shared_from_this()] { self->serve(); });
  } catch (const Error& error) {
    comm_state().abort(error.what());  // Or this rank's next call would pair with the peers' present one.
    throw;
  }
  tasks_.push_back({std::move(body), std::move(completion)});
  contended_ = true;
  brief_calls_ = brief_calls_ || brief;
  const bool wanted = available() && !(brief && checking_);
  lock.unlock();
  if (wanted) wanted_.notify_one();
}

void Queue::run_in_background() {
  const std::lock_guard lock(mutex_);
  if (available()) wanted_.notify_one();
}

/// Runs the next queued collective, unless `awaited` has completed. Running a later one could deadlock, because a peer
/// may be waiting for this thread's next call. The `done()` check and `claim()` cannot race with completion: while
/// tasks are queued, the runner gives up the queue only under `mutex_`.
bool Queue::run_next(const Completion* awaited) {
  std::unique_lock lock(mutex_);
  if (tasks_.empty() || (awaited != nullptr && awaited->done()) || !claim()) return false;
  const Task task = std::move(tasks_.front());
  tasks_.pop_front();
  contended_ = !tasks_.empty() || closed_;
  lock.unlock();

  std::shared_ptr<const void> owner;  // Outlives the guard: releasing it may block, or even make a call.
  const RunGuard guard{*this};
  std::exception_ptr error;
  try {
    error = capture_exception(task.body);
  } catch (const abi::__forced_unwind&) {
    task.completion->finish(comm_state().error());
    throw;
  }
  owner = task.completion->finish(error);
  return true;
}

void Queue::serve() {
  std::unique_lock lock(mutex_);
  for (;;) {
    if (available()) {
      lock.unlock();
      run_next();
      lock.lock();
      continue;
    }
    if (closed_ && tasks_.empty()) return;
    checking_ = std::exchange(brief_calls_, false);
    const Duration limit = checking_ ? check_interval : Duration(OnDemandThread::idle_limit);
    const bool timed_out = wanted_.wait_for(lock, limit) == std::cv_status::timeout;
    if (timed_out && !checking_ && tasks_.empty()) return worker_.retire();
  }
}

bool Queue::wait_and_run(Completion& completion, std::optional<Deadline> deadline) {
  if (inside_collective())
    throw InvalidArgument(comm_state().headline({}, "a call cannot wait for another from inside a running collective"));
  // A collective cannot be left halfway, so only a waiter without a deadline runs one.
  if (deadline) run_in_background();
  while (!deadline && !completion.done() && run_next(&completion)) continue;
  return wait_passively(completion, deadline);
}

void Queue::close(const std::exception_ptr& error) {
  std::unique_lock lock(mutex_);
  if (!closed_) closed_ = error;
  contended_ = true;
  std::thread worker = worker_.release();
  lock.unlock();

  const auto drained = [this] {
    while (run_next()) continue;
    const std::lock_guard guard(mutex_);
    return tasks_.empty() && runner_.load() == std::thread::id();
  };
  wait_until(idle_, {}, drained, [this] { return time_left_to_close(); });
  wanted_.notify_one();
  finish_thread(worker);
}

}  // namespace colligo::comm
