#pragma once

#include "fault/deadlock.hpp"
#include "fault/peer_query.hpp"
#include "fault/rank_map.hpp"

namespace colligo::fault {

/// Finds out whether a call is part of a deadlock. Runs on the thread that watches the call, and never blocks.
///
/// A *search* collects the `Activity` of the processes that the call waits for, and of those that they wait for. If
/// they seem deadlocked, it asks them again, until three rounds show every one `quiescent` with the same digest.
/// Snapshots are not simultaneous, but all those processes were blocked at once between the first two rounds. By the
/// third, each of their threads has looked for whatever was sent before that moment. So nothing can wake any of them.
class DeadlockDetector {
 public:
  /// The time between a waiter's searches.
  static constexpr Duration period = std::chrono::milliseconds(1500);

  /// `call` is as in `Wait`, and `subject` heads the warning.
  DeadlockDetector(const RankMap& rank_map, std::int64_t call, std::string subject);

  /// Begins a search, unless one is running. `late` is as in `SuspectCall`.
  void search(std::set<Id> late = {});

  /// Call before each sleep. Returns a deadlock that nothing can break, once the processes on it have been told. Prints
  /// one warning for a cycle of waits that lasts, but that something might break.
  std::optional<Deadlock> poll_once();

  bool announcing() const { return phase_ == Phase::announcing; }

 private:
  enum class Phase : std::uint8_t { idle, searching, confirming, describing, announcing };

  void begin_round(Phase phase, const std::vector<Id>& processes);
  void ask(const std::vector<Id>& processes);
  bool collect_answers();
  bool ask_more(const DeadlockSearch& found);
  void end_search_round();
  void end_confirming_round();
  void describe_cycle();
  std::vector<Id> asked() const;

  const RankMap& rank_map_;
  std::string subject_;
  SuspectCall suspect_;
  std::shared_ptr<const PeerTable> scope_;  // The job whose ranks can be asked.
  std::optional<PeerQuery> query_;
  Phase phase_ = Phase::idle;
  Deadline next_round_{Duration::zero()};
  std::map<Id, Activity> seen_;
  std::optional<Id> free_process_;  // One that was running in the last search. It is asked first in the next.
  bool described_ = false;
  bool deferred_ = false;

  // While confirming:
  Deadlock deadlock_;
  std::map<Id, Activity> earlier_;  // From the last round that counted.
  int rounds_left_ = 0;
  int equal_rounds_ = 0;
  int stale_rounds_ = 0;
};

/// The error of the call `subject` in that group, which is part of `deadlock`.
Failure deadlock_failure(const RankMap& rank_map, const std::string& subject, const Deadlock& deadlock);

}  // namespace colligo::fault
