#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "comm/completion.hpp"
#include "p2p/message_engine.hpp"
#include "util/event_fd.hpp"

namespace colligo::group {

/// Keeps a group's sends and receives moving. Thread-safe.
///
/// Threads that wait for a transfer move them all. While some are pending and nobody waits, a thread of the
/// courier's own does; it starts when that first happens.
class Courier : public Driver, public std::enable_shared_from_this<Courier> {
 public:
  explicit Courier(const std::shared_ptr<host::Link>& link) : Driver(link), mailbox_(*link, helpers_) {}

  /// For a group that spans hosts, before the first transfer. Another thread then listens to `channel` for as long
  /// as the group lives, since what comes from the network rings no bell.
  void connect(std::unique_ptr<net::Channel> channel);

  void tune(const host::Tuning& tuning) { mailbox_.tune(tuning); }

  /// Starts a transfer. If `blocking`, also waits until `completion` is done.
  void submit(host::Transfer transfer, const std::shared_ptr<Completion>& completion, bool blocking);

  bool drive(Completion& completion, std::optional<Deadline> deadline) override;

  /// Fails unmatched receives and later transfers with `error`, finishes the rest, and leaves the group.
  void close(const std::exception_ptr& error);

 private:
  class Shift;

  template <class Done, class Patience>
  bool work_until(Pace pace, Done done, Patience patience);
  bool unattended() const { return helpers_ == 0 && mailbox_.busy(); }
  void serve();
  void listen(const Chime& stop);

  std::mutex mutex_;
  std::condition_variable wanted_;    // The thread waits here for `unattended`.
  std::atomic<int> helpers_ = 0;      // Lowered before the mutex is taken to notify `wanted_`.
  std::atomic<bool> closed_ = false;  // Set under the mutex, before the threads are woken.
  host::Mailbox mailbox_;
  std::thread thread_;
  std::optional<Chime> stop_listening_;
  std::thread listener_;
};

}  // namespace colligo::group
