#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "comm/completion.hpp"
#include "p2p/message_engine.hpp"
#include "util/event_fd.hpp"

namespace colligo::comm {

/// Keeps a group's sends and receives moving. Thread-safe.
///
/// Threads that wait for a transfer move them all. While some are pending and nobody waits, a thread of the
/// progress engine's own does; it starts when that first happens.
class ProgressEngine : public Executor, public std::enable_shared_from_this<ProgressEngine> {
 public:
  explicit ProgressEngine(const std::shared_ptr<fault::CommState>& comm_state)
      : Executor(comm_state), message_engine_(*comm_state, helpers_) {}

  /// For a group that spans hosts, before the first transfer. Another thread then listens to `transport` for as long
  /// as the group lives, since what comes from the network notifies no event count.
  void connect(std::unique_ptr<transport::Transport> transport);

  void tune(const shm::Tuning& tuning) { message_engine_.tune(tuning); }

  /// Starts a transfer. If `blocking`, also waits until `completion` is done.
  void submit(p2p::Transfer transfer, const std::shared_ptr<Completion>& completion, bool blocking);

  bool drive(Completion& completion, std::optional<Deadline> deadline) override;

  /// Fails unmatched receives and later transfers with `error`, finishes the rest, and leaves the group.
  void close(const std::exception_ptr& error);

 private:
  class Shift;

  template <class Done, class TimeLeft>
  bool work_until(SpinPolicy spin_policy, Done done, TimeLeft time_left);
  bool unattended() const { return helpers_ == 0 && message_engine_.busy(); }
  void serve();
  void listen(const EventFd& stop);

  std::mutex mutex_;
  std::condition_variable wanted_;    // The thread waits here for `unattended`.
  std::atomic<int> helpers_ = 0;      // Lowered before the mutex is taken to notify `wanted_`.
  std::atomic<bool> closed_ = false;  // Set under the mutex, before the threads are woken.
  p2p::MessageEngine message_engine_;
  std::thread thread_;
  std::optional<EventFd> stop_listening_;
  std::thread listener_;
};

}  // namespace colligo::comm
