#pragma once

#include <pthread.h>

#include <atomic>
#include <csignal>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <utility>
#include <vector>

#include "gil_release.hpp"

namespace colligo::adapter {

/// Waits for keys of a TCPStore with one request, however long it takes. Torch's own `wait` cannot be interrupted,
/// blocks every other use of its connection, and logs a warning if it times out. So it runs on another thread and
/// another connection until the keys are set, and callers wait for that thread, as briefly as they like. Thread-safe.
class KeyWatcher {
 public:
  using Keys = std::vector<std::string>;

  explicit KeyWatcher(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  /// Whether all of `keys` are set within `timeout`.
  bool wait(const Keys& keys, Duration timeout) {
    if (was_last_found(keys)) return true;
    const Watch watch = watch_for(keys);
    for (const TimeLimit limit(timeout);
         watch.ended.wait_for(std::min(limit.left(), 5 * tick)) != std::future_status::ready;) {
      // Connecting can be slow, because torch looks up host names, and goes on even if the server has gone.
      const bool stuck = !*watch.connected && Clock::now() - watch.began > std::chrono::seconds(1);
      if (stuck && store_->check(keys)) return true;
      if (limit.left() == Duration::zero()) return false;
    }
    const Connection connection = watch.ended.get();
    // If only the second connection has failed, polling still works. If the store has, it throws.
    const bool found = connection || poll_until(TimeLimit(timeout), tick, [&] { return store_->check(keys); });
    const std::lock_guard lock(mutex_);
    if (watches_.erase(keys) > 0) idle_ = connection;
    if (found) last_found_ = keys;
    return found;
  }

 private:
  using Connection = c10::intrusive_ptr<c10d::Store>;

  struct Watch {
    Clock::time_point began;
    std::shared_ptr<std::atomic<bool>> connected;  // It guards no other data.
    std::shared_future<Connection> ended;          // Gives the connection back once the keys are set; null on failure.
  };

  /// Saves a request for the `get` that follows a wait.
  bool was_last_found(const Keys& keys) {
    const std::lock_guard lock(mutex_);
    return keys == last_found_;
  }

  Watch watch_for(const Keys& keys) {
    const std::lock_guard lock(mutex_);
    if (const auto known = watches_.find(keys); known != watches_.end()) return known->second;
    const auto connected = std::make_shared<std::atomic<bool>>(static_cast<bool>(idle_));
    std::packaged_task<Connection()> task([store = store_, idle = std::move(idle_), connected, keys] {
      pthread_setname_np(pthread_self(), "colligo-init");
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_BLOCK, &all, nullptr);  // The program's handlers run on the program's threads.
      try {
        Connection connection = idle ? idle : store->clone();
        *connected = true;
        connection->wait(keys, std::chrono::days(20));  // Torch passes the milliseconds to `poll` as an int.
        return connection;
      } catch (const std::exception&) {
        return Connection();
      }
    });
    const Watch watch{Clock::now(), connected, task.get_future().share()};
    std::thread(std::move(task)).detach();
    return watches_[keys] = watch;
  }

  c10::intrusive_ptr<c10d::Store> store_;
  std::mutex mutex_;
  std::map<Keys, Watch> watches_;
  Keys last_found_;
  Connection idle_;  // That of the last wait that ended.
};

}  // namespace colligo::adapter
