#include "comm/queue.hpp"

#include <colligo/error.hpp>

namespace colligo::comm {

/// The turn then ends under the mutex, so that the closer cannot see its end while the runner still needs the queue.
void Queue::expect_close() {
  const std::lock_guard lock(mutex_);
  awaited_ = true;
}

void Queue::hand_on(bool still_held) {
  const std::lock_guard lock(mutex_);
  if (still_held) runner_ = std::thread::id();
  if (!tasks_.empty()) wanted_.notify_one();
  if (closed_) idle_.notify();
}

void Queue::push(std::function<void()> body, std::shared_ptr<Completion> completion) {
  std::unique_lock lock(mutex_);
  if (closed_) {
    lock.unlock();
    completion->finish(comm_state().failed() ? comm_state().error() : closed_);
    return;
  }
  try {
    if (!worker_.joinable()) worker_ = start_thread("colligo-work", [self = shared_from_this()] { self->serve(); });
  } catch (const Error& error) {
    comm_state().abort(
        error.what());  // The call loses its turn, so the next must not pair with the peers' current one.
    throw;
  }
  tasks_.push_back({std::move(body), std::move(completion)});
  awaited_ = true;
  const bool wanted = available();
  lock.unlock();
  if (wanted) wanted_.notify_one();
}

/// Does nothing once `awaited` is done: a later call may need a peer who waits for what this thread does next. With
/// jobs queued a turn ends under the mutex, so `awaited` cannot finish and free the turn between the two looks.
bool Queue::run_next(const Completion* awaited) {
  std::unique_lock lock(mutex_);
  if (tasks_.empty() || (awaited != nullptr && awaited->done()) || !claim()) return false;
  const Task task = std::move(tasks_.front());
  tasks_.pop_front();
  awaited_ = !tasks_.empty() || closed_;
  lock.unlock();

  std::shared_ptr<const void> owner;  // Outlives the turn: releasing it may block, or even make a call.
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
  for (;;) {
    {
      std::unique_lock lock(mutex_);
      wanted_.wait(lock, [this] { return available() || (closed_ && tasks_.empty()); });
      if (tasks_.empty()) return;
    }
    run_next();
  }
}

bool Queue::drive(Completion& completion, std::optional<Deadline> deadline) {
  if (inside_collective())
    throw InvalidArgument(comm_state().headline({}, "a call cannot wait for another from inside a running collective"));
  // A turn cannot be left halfway, so only a waiter without a deadline takes one.
  while (!deadline && !completion.done() && run_next(&completion)) continue;
  return watch(completion, deadline);
}

void Queue::close(const std::exception_ptr& error) {
  std::unique_lock lock(mutex_);
  if (!closed_) closed_ = error;
  awaited_ = true;
  std::thread worker = std::move(worker_);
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
