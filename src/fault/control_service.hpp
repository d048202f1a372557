#pragma once

#include <map>
#include <mutex>

#include "control/rpc_server.hpp"
#include "fault/rpc_request.hpp"
#include "fault/status_collector.hpp"
#include "fault/status_registry.hpp"
#include "util/wait.hpp"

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
    return action(agreements_[{group, number}].voter);
  }

  /// How long ago a member of `group` first came about an agreement; zero if none has.
  Duration disputed_for(std::uint64_t group);

  /// Rings when a voter has learnt a verdict.
  Bell& bell() { return bell_; }

 private:
  struct Agreement {
    health::Voter voter;
    Clock::time_point since = Clock::now();
  };

  std::optional<std::string> vote(const health::Question& question, int job_size);
  std::optional<std::string> answer(std::string_view bytes);
  std::shared_ptr<const host::Job> job();
  Duration tidy();

  JobSummary unmet_;
  Bell bell_;
  std::optional<Census> census_;  // The clerk's alone.
  std::mutex mutex_;              // Guards the two below.
  std::shared_ptr<const host::Job> job_;
  std::map<std::pair<std::uint64_t, std::int64_t>, Agreement> agreements_;
  net::Clerk clerk_;
  std::optional<host::Board::Pin<host::Board::JobEntry>> pin_;
};

}  // namespace colligo::context
