#include "comm/callbacks.hpp"

#include <colligo/error.hpp>

namespace colligo::comm {
namespace {

// On a thread of a `Callbacks`: that object, and the callback that the thread has taken from it.
thread_local Callbacks* serving = nullptr;
thread_local const Activation* served = nullptr;

}  // namespace

bool Callbacks::may_start(const Task& task) const {
  if (!task.activation) return concurrent_ < max_concurrent;
  return std::ranges::all_of(exclusive_,
                             [&](const Activation* other) { return task.activation->descends_from(other); });
}

std::list<Callbacks::Task>::iterator Callbacks::next_task() {
  return std::ranges::find_if(tasks_, [this](const Task& task) { return may_start(task); });
}

/// Returns false if there is no idle thread, and none can be started.
bool Callbacks::wake_thread() {
  if (idle_threads_ > 0) return posted_.notify_one(), true;
  if (closed_) return false;
  try {
    threads_.start("colligo-notify", [self = shared_from_this()] { self->serve(); });
  } catch (const Error&) {
    return false;
  }
  ++idle_threads_;
  return true;
}

void Callbacks::post(Task task) {
  std::unique_lock lock(mutex_);
  if (closed_ || (may_start(task) && !wake_thread())) {
    lock.unlock();
    return task.body();
  }
  if (!task.activation) ++waiting_concurrent_;
  tasks_.push_back(std::move(task));
}

void Callbacks::let_later_ones_start() {
  if (serving == nullptr) return;
  const std::lock_guard lock(serving->mutex_);
  if (std::erase(serving->exclusive_, served) > 0 && !serving->tasks_.empty()) serving->wake_thread();
}

void Callbacks::serve() {
  serving = this;
  std::unique_lock lock(mutex_);
  for (;;) {
    auto next = tasks_.end();
    posted_.wait_for(lock, OnDemandThreads::idle_limit,
                     [&] { return (next = next_task()) != tasks_.end() || closed_; });
    --idle_threads_;
    if (next == tasks_.end())
      return threads_.retire();  // A task that must wait is left to the thread that it waits for.

    Task task = std::move(*next);
    tasks_.erase(next);
    served = task.activation.get();
    if (served != nullptr) {
      exclusive_.push_back(served);
    } else {
      --waiting_concurrent_;
      ++concurrent_;
    }
    // Several posts may have counted on this one thread. A lone running callback has no descendants yet, so only
    // concurrent callbacks could start beside it; that spares the usual case a search of all that wait.
    const bool lone = served != nullptr && exclusive_.size() == 1 && waiting_concurrent_ == 0;
    if (!lone && next_task() != tasks_.end()) wake_thread();
    running_.push_back(std::this_thread::get_id());
    lock.unlock();
    std::exchange(task.body, nullptr)();
    lock.lock();
    std::erase(running_, std::this_thread::get_id());
    served != nullptr ? void(std::erase(exclusive_, served)) : void(--concurrent_);
    ++idle_threads_;
  }
}

void Callbacks::report(fault::ActivityReport& report) {
  const std::lock_guard lock(mutex_);
  if (next_task() != tasks_.end()) report.busy = true;
  report.callbacks.insert(report.callbacks.end(), running_.begin(), running_.end());
  report.digest.add(tasks_.size());
}

void Callbacks::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  std::list<std::thread> threads = threads_.release();
  lock.unlock();
  posted_.notify_all();
  OnDemandThreads::finish(std::move(threads));
}

}  // namespace colligo::comm
