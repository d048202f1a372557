#include "comm/callbacks.hpp"

#include <atomic>
#include <colligo/error.hpp>
#include <utility>
#include <vector>

#include "util/process.hpp"

namespace colligo::comm {

/// One run of a callback.
struct Callbacks::Activation {
  Activation(std::size_t index, std::shared_ptr<const Activation> ancestor)
      : worker(index), parent(std::move(ancestor)) {}

  std::size_t worker;
  std::shared_ptr<const Activation> parent;
  std::atomic<bool> running = true;  // Guards no data: a stale "true" only costs a worker.
};

namespace {

thread_local std::shared_ptr<Callbacks::Activation> current;

}  // namespace

Callbacks::Task::Task(std::function<void()> work) : body(std::move(work)), parent(current) {}

void Callbacks::post(Task task) {
  while (task.parent && !task.parent->running) task.parent = task.parent->parent;
  const std::size_t index = task.parent ? task.parent->worker + 1 : 0;

  std::unique_lock lock(mutex_);
  if (closed_ || !open(index)) {
    lock.unlock();
    return task.body();
  }
  workers_[index].tasks.push_back(std::move(task));
  workers_[index].posted.notify_one();
}

bool Callbacks::open(std::size_t index) {
  while (workers_.size() <= index) workers_.emplace_back();
  OnDemandThread& thread = workers_[index].thread;
  try {
    if (!thread.running()) {
      thread.start("colligo-notify", [self = shared_from_this(), index] { self->serve(index); });
    }
    return true;
  } catch (const Error&) {
    return false;  // Out of threads: the callback still runs.
  }
}

void Callbacks::serve(std::size_t index) {
  std::unique_lock lock(mutex_);
  Worker& worker = workers_[index];
  for (;; lock.lock()) {
    worker.posted.wait_for(lock, OnDemandThread::idle_limit, [&] { return closed_ || !worker.tasks.empty(); });
    if (worker.tasks.empty()) return worker.thread.retire();
    const Task task = std::move(worker.tasks.front());
    worker.tasks.pop_front();
    lock.unlock();

    current = std::make_shared<Activation>(index, task.parent);
    task.body();
    std::exchange(current, nullptr)->running = false;
  }
}

void Callbacks::close() {
  std::vector<std::thread> threads;
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    for (Worker& worker : workers_) {
      worker.posted.notify_one();
      if (std::thread thread = worker.thread.release(); thread.joinable()) threads.push_back(std::move(thread));
    }
  }
  // A callback may be waiting for the library thread that closes, so that one must not wait for callbacks.
  for (std::thread& thread : threads) on_library_thread() ? thread.detach() : thread.join();
}

}  // namespace colligo::comm
