#include "comm/callbacks.hpp"

#include <atomic>
#include <colligo/error.hpp>
#include <utility>
#include <vector>

#include "util/process.hpp"

namespace colligo::group {

/// One run of a callback.
struct Callbacks::Activation {
  Activation(std::size_t index, std::shared_ptr<const Activation> ancestor)
      : lane(index), parent(std::move(ancestor)) {}

  std::size_t lane;
  std::shared_ptr<const Activation> parent;
  std::atomic<bool> running = true;  // Guards no data: a stale "true" only costs a lane.
};

namespace {

thread_local std::shared_ptr<Callbacks::Activation> current;

}  // namespace

Callbacks::Task::Task(std::function<void()> work) : body(std::move(work)), parent(current) {}

void Callbacks::post(Task task) {
  while (task.parent && !task.parent->running) task.parent = task.parent->parent;
  const std::size_t index = task.parent ? task.parent->lane + 1 : 0;

  std::unique_lock lock(mutex_);
  if (closed_ || !open(index)) {
    lock.unlock();
    return task.body();
  }
  lanes_[index].tasks.push_back(std::move(task));
  lanes_[index].posted.notify_one();
}

bool Callbacks::open(std::size_t index) {
  while (lanes_.size() <= index) lanes_.emplace_back();
  std::thread& thread = lanes_[index].thread;
  try {
    if (!thread.joinable()) {
      thread = start_thread("colligo-then", [self = shared_from_this(), index] { self->serve(index); });
    }
    return true;
  } catch (const Error&) {
    return false;  // Out of threads: the callback still runs.
  }
}

void Callbacks::serve(std::size_t index) {
  std::unique_lock lock(mutex_);
  Lane& lane = lanes_[index];
  for (;; lock.lock()) {
    lane.posted.wait(lock, [&] { return closed_ || !lane.tasks.empty(); });
    if (lane.tasks.empty()) return;
    const Task task = std::move(lane.tasks.front());
    lane.tasks.pop_front();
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
    for (Lane& lane : lanes_) {
      lane.posted.notify_one();
      if (lane.thread.joinable()) threads.push_back(std::move(lane.thread));
    }
  }
  // A callback may be waiting for the library thread that closes, so that one must not wait for callbacks.
  for (std::thread& thread : threads) on_library_thread() ? thread.detach() : thread.join();
}

}  // namespace colligo::group
