#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/process.hpp"
#include "host/layout.hpp"
#include "host/segment.hpp"

namespace colligo::host {

class Roster;

/// Why a group failed.
struct Failure {
  Fault fault;
  std::vector<int> culprits;
  std::string text;
};

/// One rank's attachment to a group's shared memory: who the members are, whether they are still there, and
/// whether the group has failed. Thread-safe.
///
/// The first failure that any member reports is the group's, and all raise that one. So a rank that gives up and
/// exits is never blamed in place of the rank that it was waiting for.
class Link {
 public:
  struct Setup {
    std::string name;
    std::vector<int> members;  ///< Their ranks in the roster.
    int rank = 0;
    Segment segment;
    std::shared_ptr<const Roster> roster;
    std::function<bool()> interrupted;
  };

  explicit Link(Setup setup);

  const std::string& name() const { return setup_.name; }
  const std::vector<int>& members() const { return setup_.members; }
  int rank() const { return setup_.rank; }
  int size() const { return static_cast<int>(setup_.members.size()); }
  const Layout& layout() const { return layout_; }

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
  /// The failure of `subject` for want of `ranks`, which are gone.
  Failure lost(const std::string& subject, std::vector<int> ranks) const;
  /// The failure of `subject` because `ranks` did not arrive.
  Failure late(const std::string& subject, std::vector<int> ranks, Duration timeout) const;
  void advance(Stage stage);

  /// Throws Aborted if this is one of the caller's threads and the caller wants it back.
  void check_interrupt() const;

  /// How this thread should wait.
  Pace pace() const;
  /// Until this is called, waiters assume that cores are short. Call it before other threads use the link.
  void set_crowded(bool crowded) { crowded_ = crowded; }

 private:
  void wake_everyone() const;

  Setup setup_;
  Layout layout_;
  bool crowded_ = true;
  std::mutex reporting_;
};

}  // namespace colligo::host
