#pragma once

#include <mutex>

#include "fault/comm_state.hpp"
#include "p2p/protocol.hpp"
#include "p2p/request_monitor.hpp"
#include "transport/shm/tuning.hpp"
#include "util/spin_lock.hpp"

namespace colligo::p2p {

/// One rank's sends and receives in one group: the `Protocol` behind a lock, tied to the group's failure and its trace.
///
/// It has no thread and never waits for a peer. For as long as it is `busy`, someone must call `progress` whenever
/// `wakeup` is notified and once a `poll_interval`, and `check_requests` once a `tick`.
class MessageEngine {
 public:
  explicit MessageEngine(fault::CommState& comm_state);

  EventCount& wakeup() const { return control_.packets; }
  /// Notified by peers that are waiting for this rank to call `progress`.
  EventCount& progress_wanted() const { return control_.progress_wanted; }

  /// These two may be out of date, unless this thread was the last to use the engine.
  bool busy() const { return busy_.load(std::memory_order_relaxed); }
  Duration poll_interval() const {
    return awaits_device_.load(std::memory_order_relaxed) ? std::chrono::microseconds(50) : tick;
  }

  void tune(const shm::Tuning& tuning);

  /// The way to members on other hosts. `progress` is also due when the result of `arm` says so.
  void connect(std::unique_ptr<transport::Transport> transport);
  int arm();
  void disconnect();

  /// Sends a short message to a rank on this host with no request, if that can be done at once.
  bool try_send(const Transfer& send, bool blocking);
  /// `blocking` is for the trace.
  void post(Request& request, bool blocking);
  /// The message that a recv would match now, if any. Throws if the group has failed or has been shut down.
  std::optional<Received> try_probe(int source, std::int64_t tag);

  /// Moves what can be moved now, and returns whether anything did. Once the group has failed, it ends all requests.
  bool progress();
  /// The same for a caller that must not block. It does nothing while another thread is in the engine, and releases no
  /// request. Returns whether `progress` is due for that.
  bool try_progress();
  /// See `RequestMonitor::check`.
  void check_requests(bool blocked);
  void ask_peers_for_progress();

  /// Whether any request is pending, or with `receives_only` any but a send.
  bool has_pending(bool receives_only = false);
  /// Ends the receives that have no message yet, and every later request, with `error`.
  void close(const std::exception_ptr& error);

 private:
  using Lock = std::unique_lock<SpinLock>;

  template <class Action>
  void step(Action action);
  template <class Action>
  void run(Action action);
  void complete_ended();
  std::uint64_t record(const Transfer& transfer, bool blocking);

  fault::CommState& comm_state_;
  shm::RankControl& control_;
  SpinLock lock_;
  Protocol protocol_;
  RequestMonitor monitor_;
  IntrusiveList<Request> to_release_;
  std::exception_ptr closed_;
  // Written under the lock. Relaxed: they guard no data.
  std::atomic<bool> busy_ = false;
  std::atomic<bool> awaits_device_ = false;
};

}  // namespace colligo::p2p
