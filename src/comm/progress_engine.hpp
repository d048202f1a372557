#pragma once

#include <mutex>
#include <span>
#include <thread>

#include "comm/completion.hpp"
#include "p2p/message_engine.hpp"
#include "util/event_fd.hpp"
#include "util/on_demand_thread.hpp"

namespace colligo::comm {

/// Keeps a group's sends and receives moving. Thread-safe.
///
/// A thread that waits for a request, or tests one, moves them all. Most programs do so soon after posting, and waking
/// another thread would cost more than the message. So the progress thread only checks once a millisecond. It takes
/// over when requests are pending and nobody has waited since its last check, when a peer asks for progress, and when a
/// callback is registered.
class ProgressEngine : public Executor, public std::enable_shared_from_this<ProgressEngine> {
 public:
  static std::shared_ptr<ProgressEngine> create(const std::shared_ptr<fault::CommState>& comm_state,
                                                std::shared_ptr<Callbacks> callbacks);

  /// For a group that spans hosts, before the first request. Another thread then listens to `transport` for as long
  /// as the group lives, since packets from the network notify no event count.
  void connect(std::unique_ptr<transport::Transport> transport);

  void tune(const shm::Tuning& tuning) { messages_.tune(tuning); }

  /// These two return when the transfers have ended, and throw the first error. Their buffers are only borrowed, so an
  /// interrupt aborts the group. So does a recv that is refused beside a send.
  Received run(p2p::Transfer&& transfer);
  Received run(p2p::Transfer&& send, p2p::Transfer&& recv);

  /// Returns null if the transfer has succeeded already.
  std::shared_ptr<Completion> start(p2p::Transfer&& transfer, std::shared_ptr<const void>&& owner);

  std::optional<Received> try_probe(int source, std::int64_t tag) { return messages_.try_probe(source, tag); }

  bool wait_and_run(Completion& completion, std::optional<Deadline> deadline) override;
  void poll() override;
  void run_in_background() override;

  /// Fails unmatched receives and later requests with `error`, finishes the rest, and leaves the group.
  void close(const std::exception_ptr& error);

 private:
  ProgressEngine(const std::shared_ptr<fault::CommState>& comm_state, std::shared_ptr<Callbacks> callbacks)
      : Executor(comm_state, std::move(callbacks)), messages_(*comm_state) {}

  template <class Done, class TimeLeft>
  bool progress_until(SpinPolicy spin_policy, bool is_user_thread, Done done, TimeLeft time_left);
  template <class Done, class TimeLeft>
  bool wait(SpinPolicy spin_policy, Done done, TimeLeft time_left);
  template <class Post, class Done>
  void run_blocking(Post post, Done done);

  void end_all_requests(const std::string& reason);

  void activate_thread();
  bool park();
  void serve();
  void listen(const EventFd& stop);

  p2p::MessageEngine messages_;
  std::weak_ptr<Executor> self_;  // Converting `weak_from_this()` would cost each request two more atomic instructions.

  /// Grows whenever a waiting thread polls. Relaxed, and an increment may be lost: the thread only asks if it changed.
  std::atomic<std::uint32_t> waiter_polls_ = 0;
  // The next three are sequentially consistent. The progress thread clears `thread_active_` and then reads
  // `sleeping_waiters_` and the pending requests. Other threads change those and then read `thread_active_`. So one
  // side always sees the other.
  std::atomic<int> sleeping_waiters_ = 0;    // Waiting threads that have begun to sleep between their polls.
  std::atomic<bool> thread_active_ = false;  // Whether the progress thread runs and is not parked.
  std::atomic<bool> take_over_now_ = false;  // Whether it is to take over at once.
  EventCount unparked_;

  std::mutex mutex_;                  // Guards the threads' handles.
  std::atomic<bool> closed_ = false;  // Set under the mutex, before the threads are woken.
  OnDemandThread thread_;
  std::optional<EventFd> stop_listening_;
  std::thread listener_;
};

}  // namespace colligo::comm
