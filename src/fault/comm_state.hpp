#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "fault/rank_map.hpp"
#include "fault/status_registry.hpp"
#include "trace/flight_recorder.hpp"
#include "transport/shm/layout.hpp"
#include "transport/shm/segment.hpp"
#include "util/process.hpp"

namespace colligo::fault {

/// One rank's view of a group: who the members are, whether they are alive, and whether the group has failed.
/// Thread-safe.
///
/// The first failure that any member reports becomes the group's, and all members raise that one. It spreads through
/// shared memory on a host, and through the heartbeat between hosts. So a rank that times out and exits is never blamed
/// in place of the rank that it was waiting for.
class CommState {
 public:
  struct Setup {
    RankMap rank_map;
    shm::Segment segment;  ///< Shared by the members on this host.
    std::function<bool()> interrupted;
    Duration timeout;  ///< Of a call that gives none.
    bool placement_invariant;
    /// Wakes the message waits of a member on this host, given its rank in the job.
    std::function<void(int)> wake_messages;
  };

  /// The skew allowed between a remote rank's last message and the notice that it has ended. They travel on different
  /// connections, so either may arrive first.
  static constexpr Duration gossip_delay = std::chrono::milliseconds(400);

  explicit CommState(Setup setup);
  ~CommState();
  CommState(const CommState&) = delete;

  const RankMap& rank_map() const { return setup_.rank_map; }
  const std::string& name() const { return rank_map().name; }
  const std::vector<int>& members() const { return rank_map().members; }
  Duration timeout() const { return setup_.timeout; }
  bool placement_invariant() const { return setup_.placement_invariant; }
  int rank() const { return rank_; }
  int size() const { return rank_map().size(); }

  /// The members on this host, ascending. A member's index in this list is its local rank.
  const std::vector<int>& locals() const { return locals_; }
  /// Negative for a member on another host.
  int local_rank(int rank) const { return local_ranks_[rank]; }
  const shm::Layout& layout() const { return layout_; }

  /// The number of the last collective that this rank began.
  std::int64_t call() const { return call_.load(std::memory_order_relaxed); }
  void count_call() { call_.store(call() + 1, std::memory_order_relaxed); }
  /// The number of the last one that it completed.
  std::int64_t completed() const { return completed_.load(std::memory_order_relaxed); }
  void complete_call() { completed_.store(call(), std::memory_order_relaxed); }

  trace::FlightRecorder& recorder() { return recorder_; }

  std::string introduce(int rank) const { return rank_map().introduce(rank); }
  std::string headline(const std::string& subject, const std::string& text) const {
    return rank_map().headline(subject, text);
  }

  bool failed() const { return layout_.header().reporter.load(std::memory_order_acquire) != 0; }
  std::optional<Failure> failure() const;
  /// The group's failure, or null.
  std::exception_ptr error() const;
  /// Fails the group, unless it has failed already, and wakes every waiter on every rank.
  void report(const Failure& failure);
  /// Reports, then throws the group's failure.
  [[noreturn]] void fail(const Failure& failure);
  /// Fails the group with `Fault::aborted`, blaming this rank and giving `why` as the reason.
  void abort(const std::string& why);

  /// Publishes this group's error to other ranks; call it before the error reaches the program. If this process then
  /// exits or skips a collective in another group, they report this error as the root cause, and do not blame this
  /// rank.
  void publish_root_cause() const;

  /// Whether `rank` has ended, or its shutdown has reached `stage`.
  bool gone(int rank, shm::Stage stage = shm::Stage::closing) const;
  /// Whether data that `rank` sent in the current collective may be on its way from another host, although `rank` is
  /// gone: its process has ended, or it began this call before it shut the group down.
  bool may_have_sent(int rank) const;
  /// Whether `rank` has ended without shutting the group down.
  bool died(int rank) const;
  bool cut_off(int rank) const { return peer_status(rank).loss.peer_state == transport::PeerState::cut_off; }

  struct RemoteLosses {
    std::vector<int> ended;
    bool any_cut_off = false;
  };
  /// For a group that spans hosts: the members that are known to have died or been cut off.
  RemoteLosses remote_losses() const;

  /// Builds the failure of the call `subject`, which needs `ranks` that have died or left.
  Failure lost(const std::string& subject, std::vector<int> ranks) const;
  /// Builds the failure of the call `subject` when the connection to `rank` has broken, but `rank` is not known to be
  /// gone.
  Failure connection_failure(const std::string& subject, int rank, const std::string& reason) const;
  /// Tells all members that this rank's shutdown has reached `stage`.
  void advance(shm::Stage stage);

  /// Throws Aborted if this is one of the caller's threads and `Setup::interrupted` returns true.
  void check_interrupt() const;

  /// How this thread should wait.
  SpinPolicy spin_policy() const;
  bool is_oversubscribed() const { return oversubscribed_.load(std::memory_order_relaxed); }
  /// Until this is called, waiters assume that there are more ranks than cores.
  void set_oversubscribed(bool oversubscribed) { oversubscribed_.store(oversubscribed, std::memory_order_relaxed); }

 private:
  struct PeerStatus {
    shm::Stage stage;
    Loss loss;
    std::int64_t last_call = -1;  // Known once a rank on another host has left `Stage::open`.
  };

  PeerStatus peer_status(int rank) const;
  void record(const Failure& failure);
  void spread() const;
  void wake_everyone() const;

  Setup setup_;
  int rank_;
  Heartbeat* heartbeat_;  // Null if all members are on this host.
  std::vector<int> local_ranks_;
  std::vector<int> locals_;
  shm::Layout layout_;
  std::atomic<std::int64_t> call_ = -1;  // Relaxed, as are the next two: none guards other data.
  std::atomic<std::int64_t> completed_ = 0;
  std::atomic<bool> oversubscribed_ = true;
  std::mutex reporting_;
  trace::FlightRecorder recorder_;
  mutable std::once_flag spread_;
  std::optional<StatusRegistry::Registration<StatusRegistry::GroupEntry>> registration_;
};

}  // namespace colligo::fault
