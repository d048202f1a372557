#pragma once

#include <mutex>

#include "fault/comm_state.hpp"
#include "p2p/protocol.hpp"
#include "p2p/request_monitor.hpp"
#include "transport/shm/segment.hpp"
#include "transport/shm/tuning.hpp"
#include "util/spin_lock.hpp"

namespace colligo::p2p {

/// One rank's sends and receives in all groups of a job: the `Protocol` behind a lock, tied to the groups' failures and
/// traces.
///
/// It has no thread and never waits for a peer. For as long as it is `busy`, someone must call `progress` whenever
/// `wakeups().packets` is notified and once a `poll_interval`, and `check_requests` once a `tick`.
class MessageEngine {
 public:
  /// The context of one group.
  class GroupContext final : public Context {
   public:
    GroupContext(MessageEngine& engine, fault::CommState& comm_state)
        : Context(comm_state.rank(), comm_state.members()),
          comm_state_(comm_state),
          monitor_(comm_state, engine.protocol_, *this) {}

   private:
    friend MessageEngine;

    std::exception_ptr refusal(const Request& request, const std::string& why) override;
    std::exception_ptr abort(const std::string& why) override;
    /// What new requests fail with, or null.
    [[gnu::noinline]] std::exception_ptr error() const {
      return closed_ ? closed_ : comm_state_.failed() ? comm_state_.error() : nullptr;
    }

    fault::CommState& comm_state_;
    RequestMonitor monitor_;
    std::exception_ptr closed_;
  };

  /// `rings` has the `shm::RingLayout` of the job's ranks on this host.
  MessageEngine(const fault::PeerTable& job, shm::Segment rings);

  const shm::RingLayout& layout() const { return layout_; }
  shm::Wakeups& wakeups() const { return wakeups_; }
  /// Returns a function that tells a rank on this host, given its rank in the job, that one of its groups has failed.
  std::function<void(int)> failure_notifier() const;

  /// These two may be out of date, unless this thread was the last to use the engine.
  bool busy() const { return busy_.load(std::memory_order_relaxed); }
  Duration poll_interval() const {
    return awaits_device_.load(std::memory_order_relaxed) ? std::chrono::microseconds(50) : tick;
  }

  void tune(const shm::Tuning& tuning);

  /// Sets the transport to ranks on other hosts. `progress` is also due when the result of `arm` says so.
  void connect(std::unique_ptr<transport::Transport> transport);
  int arm();
  void disconnect();

  /// See `Protocol`.
  void open(GroupContext& context);
  void connect(GroupContext& context, std::vector<std::uint32_t> ids);
  void close(GroupContext& context);
  /// Ends the context's receives that have no message yet, and its later requests, with `error`.
  void cancel(GroupContext& context, const std::exception_ptr& error);
  /// See `Protocol::cancel`.
  void cancel(Request& request, const std::exception_ptr& error);

  /// Sends a short message to a rank on this host with no request, if that can be done at once.
  bool try_send(GroupContext& context, const Transfer& send, bool blocking);
  /// `blocking` is for the trace.
  void post(GroupContext& context, Request& request, bool blocking);
  /// The message that a recv would match now, if any. Throws if the group has failed or has been shut down. Polling for
  /// a dead rank for too long fails the group.
  std::optional<Received> try_probe(GroupContext& context, const Transfer& probe);

  /// Moves what can be moved now, and returns whether anything did. It ends the requests of groups that have failed.
  [[gnu::noinline]] bool progress();
  /// The same for a caller that must not block. It does nothing while another thread is in the engine, and releases no
  /// request. Returns whether `progress` is due for that.
  bool try_progress();
  /// Looks for lost ranks and timeouts, at most once a `tick`.
  void check_requests();
  void ask_peers_for_progress();
  /// Ends the requests of `context`, which has failed.
  void end_requests(GroupContext& context);

  bool has_pending();
  /// Whether any of its requests is pending, or with `receives_only` any but a send.
  bool has_pending(const GroupContext& context, bool receives_only);

 private:
  using Lock = std::unique_lock<SpinLock>;

  template <class Action>
  void step(Action action);
  template <class Action>
  void run(Action action);
  template <class Action>
  void for_each_context(Action action);
  void end_if_failed(GroupContext& context);
  [[gnu::cold, gnu::noinline]] void end_failed_contexts();
  [[gnu::cold, gnu::noinline]] void fail_all_contexts(const char* why);
  [[gnu::noinline]] void start_send(GroupContext& context, Request& send);
  [[gnu::noinline]] void complete_ended();
  [[gnu::noinline]] void release_requests(Lock& lock);
  bool has_unposted_callbacks() const { return !to_release_.empty() || releases_ended_ != releases_begun_; }
  void report(fault::ActivityReport& report);
  static std::uint64_t record(GroupContext& context, const Transfer& transfer, bool blocking);

  shm::Segment rings_;
  std::vector<int> locals_;
  shm::RingLayout layout_;
  shm::Wakeups& wakeups_;
  SpinLock lock_;
  Protocol protocol_;
  IntrusiveList<Request> to_release_;
  std::uint32_t failures_seen_ = 0;
  Deadline next_check_{Duration::zero()};
  // Written under the lock. Relaxed: they guard no data.
  std::atomic<bool> busy_ = false;
  std::atomic<bool> awaits_device_ = false;
  // Requests are being released outside the lock, which starts their callbacks, while these two differ. The increment
  // of `releases_ended_` pairs with the load in `has_unposted_callbacks`.
  std::uint64_t releases_begun_ = 0;
  std::atomic<std::uint64_t> releases_ended_ = 0;
  std::atomic<int> releasing_ = 0;  // The threads that are releasing owners, which may make calls. Guards no data.

  std::vector<fault::Id> ids_;  // Of the job's ranks.
  std::uint64_t channel_;       // As in `fault::Traffic`.
  std::shared_ptr<fault::StatusRegistry> registry_;
  fault::ActivitySource activity_source_;
};

}  // namespace colligo::p2p
