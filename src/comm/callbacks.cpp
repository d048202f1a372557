#include "comm/callbacks.hpp"

#include <colligo/error.hpp>

namespace colligo::comm {

bool Callbacks::may_start(const Task& task) const {
  if (!task.activation) return concurrent_ < max_concurrent;
  return task.urgent || std::ranges::all_of(
                            exclusive_, [&](const Activation* other) { return task.activation->descends_from(other); });
}

/// A task that may start, and its list. The list is null if there is none.
std::pair<std::list<Callbacks::Task>*, std::list<Callbacks::Task>::iterator> Callbacks::next_task() {
  if (!unordered_.empty() && may_start(unordered_.front())) return {&unordered_, unordered_.begin()};
  const auto found = std::ranges::find_if(ordered_, [this](const Task& task) { return may_start(task); });
  return {found != ordered_.end() ? &ordered_ : nullptr, found};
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
  (task.activation ? ordered_ : unordered_).push_back(std::move(task));
}

void Callbacks::start_now(const Activation* callback) {
  const std::lock_guard lock(mutex_);
  if (exclusive_.empty() || std::ranges::count(exclusive_, callback) > 0) return;
  const auto found = std::ranges::find(ordered_, callback, [](const Task& task) { return task.activation.get(); });
  if (found == ordered_.end() || may_start(*found)) return;
  found->urgent = true;
  wake_thread();
}

void Callbacks::serve() {
  for (std::unique_lock lock(mutex_);; ++idle_threads_) {
    posted_.wait_for(lock, OnDemandThreads::idle_limit, [this] { return closed_ || next_task().first != nullptr; });
    --idle_threads_;
    const auto [list, next] = next_task();
    if (list == nullptr) return threads_.retire();  // A task that must wait is left to the thread that it waits for.

    Task task = std::move(*next);
    list->erase(next);
    const Activation* const served = task.activation.get();
    served != nullptr ? exclusive_.push_back(served) : void(++concurrent_);
    // Wake another thread if a second task can start, since several posts may have relied on this one. Skip that search
    // if this is the only callback running and none is unordered: only its descendants could start, and it has none
    // yet.
    const bool lone = served != nullptr && exclusive_.size() == 1 && unordered_.empty();
    if (!lone && next_task().first != nullptr) wake_thread();
    running_.push_back(std::this_thread::get_id());
    lock.unlock();
    std::exchange(task.body, nullptr)();
    lock.lock();
    std::erase(running_, std::this_thread::get_id());
    served != nullptr ? void(std::erase(exclusive_, served)) : void(--concurrent_);
  }
}

void Callbacks::report(fault::ActivityReport& report) {
  const std::lock_guard lock(mutex_);
  if (next_task().first != nullptr) report.busy = true;
  report.callbacks.insert(report.callbacks.end(), running_.begin(), running_.end());
  report.digest.add(ordered_.size() + unordered_.size());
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
