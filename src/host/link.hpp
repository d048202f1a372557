#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/process.hpp"
#include "health/monitor.hpp"
#include "host/layout.hpp"
#include "host/segment.hpp"

namespace colligo::net {
class Heartbeat;
}

namespace colligo::host {

class Roster;

/// Why a group failed.
struct Failure {
  Fault fault;
  std::vector<int> culprits;
  std::string text;
};

/// One rank's attachment to a group: who the members are, whether they are still there, and whether the group has
/// failed. Thread-safe.
///
/// The first failure that any member reports is the group's, and all raise that one: on a host through shared
/// memory, and between hosts through the heartbeat. So a rank that gives up and exits is never blamed in place of
/// the rank that it was waiting for.
class Link {
 public:
  struct Setup {
    std::string name;
    std::uint64_t key = 0;
    std::vector<int> members;  ///< Their ranks in the job.
    int rank = 0;
    Segment segment;  ///< Shared by the members on this host.
    std::shared_ptr<const Roster> roster;
    std::shared_ptr<net::Heartbeat> heartbeat;  ///< Null if all members are on this host.
    std::function<bool()> interrupted;
  };

  /// How much later than news of a rank's end its last message may come from another host, or the other way round.
  static constexpr Duration news_delay = std::chrono::milliseconds(400);

  explicit Link(Setup setup);
  ~Link();
  Link(const Link&) = delete;

  const std::string& name() const { return setup_.name; }
  const std::vector<int>& members() const { return setup_.members; }
  int rank() const { return setup_.rank; }
  int size() const { return static_cast<int>(setup_.members.size()); }

  /// The members on this host, ascending. Their places in this list are their seats in the layout.
  const std::vector<int>& locals() const { return locals_; }
  /// Negative for a member on another host.
  int seat(int rank) const { return seats_[rank]; }
  const Layout& layout() const { return layout_; }

  /// The number of the last collective that this rank began.
  std::int64_t call() const { return call_.load(std::memory_order_relaxed); }
  void count_call() { call_.store(call() + 1, std::memory_order_relaxed); }

  /// "rank 2 (host node7, pid 31877)".
  std::string introduce(int rank) const;
  /// "(host node7, pid 31877)".
  std::string whereabouts(int rank) const;
  /// `text` as an error of this group; `subject` is the call, such as "call 12", or empty.
  std::string headline(const std::string& subject, const std::string& text) const;

  bool failed() const { return layout_.commons().reporter.load(std::memory_order_acquire) != 0; }
  /// The group's failure, or null.
  std::exception_ptr error() const;
  /// Fails the group, unless it has failed already, and wakes every waiter on every rank.
  void report(const Failure& failure);
  /// Reports, then throws the group's failure.
  [[noreturn]] void fail(const Failure& failure);
  /// Reports that this rank cannot go on, and why.
  void abort(const std::string& why);

  /// Whether `rank` has ended, or its shutdown has reached `stage`.
  bool gone(int rank, Stage stage = Stage::closing) const;
  /// Whether `rank` has ended without shutting the group down.
  bool died(int rank) const;
  bool cut_off(int rank) const { return standing(rank).loss.fate == health::Fate::cut_off; }

  struct Casualties {
    std::vector<int> ended;
    bool any_cut_off = false;
  };
  /// The members that are known to have died on other hosts.
  Casualties casualties() const;

  /// The ranks that hold up this rank's collective, given those that it is `waiting_for`. Across hosts these may
  /// themselves be waiting, so all members are asked where they are, which takes a moment.
  std::vector<int> roll_call(std::vector<int> waiting_for) const;

  /// The failure of `subject` for want of `ranks`, which are gone.
  Failure lost(const std::string& subject, std::vector<int> ranks) const;
  /// The failure of `subject` because the way to `rank` has broken, though it is not known to be gone.
  Failure severed(const std::string& subject, int rank, const std::string& reason) const;
  /// The failure of `subject` because `ranks` did not arrive.
  Failure late(const std::string& subject, std::vector<int> ranks, Duration timeout) const;
  void advance(Stage stage);

  /// Throws Aborted if this is one of the caller's threads and the caller wants it back.
  void check_interrupt() const;

  /// How this thread should wait.
  Pace pace() const;
  /// Until this is called, waiters assume that cores are short.
  void set_crowded(bool crowded) { crowded_.store(crowded, std::memory_order_relaxed); }

 private:
  struct Standing {
    Stage stage;
    health::Loss loss;
  };

  Standing standing(int rank) const;
  const Report& first_report() const;
  void record(const Report& report);
  void wake_everyone() const;

  Setup setup_;
  std::vector<int> seats_;
  std::vector<int> locals_;
  Layout layout_;
  std::atomic<std::int64_t> call_ = -1;  // Relaxed, as is `crowded_`: neither guards other data.
  std::atomic<bool> crowded_ = true;
  std::mutex reporting_;
};

}  // namespace colligo::host
