#pragma once

#include <map>
#include <mutex>

#include "base/wait.hpp"
#include "context/census.hpp"
#include "health/question.hpp"
#include "host/board.hpp"
#include "net/clerk.hpp"

namespace colligo::context {

/// What a rank does without its program: it tells other ranks and `colligo status` where it is, and votes.
/// Thread-safe.
class Office {
 public:
  /// Opens ahead of the meeting, so that a rank that waits there can be seen too.
  Office(const std::string& door, int rank, int size);

  void serve(const std::shared_ptr<const host::Job>& job);

  /// Returns `action(voter)`, with this rank's voter in agreement `number` of `group`.
  template <class Action>
  auto with_voter(std::uint64_t group, std::int64_t number, Action action) {
    const std::lock_guard lock(mutex_);
    return action(voters_[{group, number}]);
  }

  /// Whether a member of `group` has been here about an agreement.
  bool is_disputed(std::uint64_t group);

  /// Rings when a voter has learnt a verdict.
  Bell& bell() { return bell_; }

 private:
  std::optional<std::string> answer(std::string_view bytes);
  std::shared_ptr<const host::Job> job();
  Duration tidy();

  JobSummary unmet_;
  Bell bell_;
  std::optional<Census> census_;  // The clerk's alone.
  std::mutex mutex_;              // Guards the two below.
  std::shared_ptr<const host::Job> job_;
  std::map<std::pair<std::uint64_t, std::int64_t>, health::Voter> voters_;
  net::Clerk clerk_;
  std::optional<host::Board::Pin<host::Board::JobEntry>> pin_;
};

}  // namespace colligo::context
