#include "fault/deadlock_detector.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "fault/rpc_request.hpp"
#include "fault/status_registry.hpp"
#include "fault/wait_text.hpp"
#include "util/log.hpp"
#include "util/serialize.hpp"
#include "util/wait.hpp"

namespace colligo::fault {
namespace {

using namespace std::chrono_literals;
using Topic = RpcRequest::Topic;

/// A process that is silent for longer counts as running.
constexpr Duration time_to_report = 1s;
/// Lets every waiting thread check its condition between two rounds.
constexpr Duration pause_between_rounds = 3 * tick;
constexpr int equal_rounds_needed = 3;
/// A search ends after this many rounds that found some process not quiescent, or changed.
constexpr int max_failed_rounds = 4;
/// How long all waits on a cycle must have lasted before a warning describes it.
constexpr Duration time_to_describe = 5s;
constexpr std::size_t first_batch = 8;

std::vector<int> culprits_of(const RankMap& rank_map, const Deadlock& deadlock) {
  return rank_map.ranks_among({deadlock.processes.begin(), deadlock.processes.end()});
}

}  // namespace

DeadlockDetector::DeadlockDetector(const RankMap& rank_map, std::int64_t call, std::string subject)
    : rank_map_(rank_map),
      subject_(std::move(subject)),
      suspect_{rank_map.job->ids[rank_map.job->rank], rank_map.context_id, call} {}

void DeadlockDetector::search(std::set<Id> late) {
  if (phase_ != Phase::idle) return;
  suspect_.late = std::move(late);
  scope_ = rank_map_.job->registry->widest(rank_map_.job);
  begin_round(Phase::searching, {});
}

void DeadlockDetector::begin_round(Phase phase, const std::vector<Id>& processes) {
  phase_ = phase;
  seen_.clear();
  RpcRequest request{phase == Phase::announcing   ? Topic::deadlock
                     : phase == Phase::confirming ? Topic::all_activity
                                                  : Topic::activity};
  if (phase == Phase::announcing) request.deadlock = deadlock_;
  query_.emplace(*scope_, pack(request));
  ask(processes);
}

void DeadlockDetector::ask(const std::vector<Id>& processes) {
  for (const Id who : processes) {
    seen_.try_emplace(who);  // It counts as running unless it answers. A process of another job cannot be asked.
    if (const auto rank = scope_->ranks.find(who); rank != scope_->ranks.end()) query_->ask(rank->second);
  }
}

std::vector<Id> DeadlockDetector::asked() const {
  std::vector<Id> all;
  all.reserve(seen_.size());
  for (const auto& entry : seen_) all.push_back(entry.first);
  return all;
}

/// Returns true when no more answers are expected.
bool DeadlockDetector::collect_answers() {
  for (const auto& [rank, bytes] : query_->advance({})) {
    seen_[scope_->ids[rank]] = unpack<Activity>(bytes).value_or(Activity());
  }
  for (const auto& [rank, silence] : query_->silences()) {
    if (silence >= time_to_report || scope_->loss(rank).peer_state != transport::PeerState::present)
      query_->forget(rank);
  }
  return query_->silences().empty();
}

std::optional<Deadlock> DeadlockDetector::poll_once() {
  while (phase_ != Phase::idle && next_round_.passed() && collect_answers()) {
    if (phase_ == Phase::announcing) {
      phase_ = Phase::idle;
      return deadlock_;
    }
    if (phase_ == Phase::searching) {
      end_search_round();
    } else {
      phase_ == Phase::confirming ? end_confirming_round() : describe_cycle();
    }
  }
  return std::nullopt;
}

/// Asks some of the processes that `found` lacks, and returns false if it lacks none. One that is running often settles
/// the search, so the batches start small.
bool DeadlockDetector::ask_more(const DeadlockSearch& found) {
  std::vector<Id> batch = found.unasked;
  if (batch.size() > first_batch && free_process_ && std::ranges::count(batch, *free_process_) > 0) {
    batch = {*free_process_};
  }
  batch.resize(std::min(batch.size(), std::max(first_batch, 4 * seen_.size())));
  ask(batch);
  // A long chain would reveal one process a round, so also ask as many other members as have been asked so far.
  const std::size_t goal = batch.empty() || seen_.size() < first_batch ? 0 : 2 * seen_.size();
  for (int rank = 0; rank < rank_map_.size() && seen_.size() < goal; ++rank) {
    if (!seen_.contains(rank_map_.id(rank))) ask({rank_map_.id(rank)});
  }
  return !batch.empty();
}

void DeadlockDetector::end_search_round() {
  DeadlockSearch found = find_deadlock(suspect_, seen_, Activity::State::blocked);
  if (ask_more(found)) return;
  for (const auto& [who, activity] : seen_) {
    if (who != suspect_.self && activity.state < Activity::State::blocked) free_process_ = who;
  }
  if (!found.deadlock) return describe_cycle();
  // Every process on a long cycle finds it. Give the first of them the time until the next search to confirm it alone.
  const std::vector<Id>& processes = found.deadlock->processes;
  if (suspect_.call < 0 && processes.size() > first_batch && processes.front() != suspect_.self &&
      !std::exchange(deferred_, true)) {
    phase_ = Phase::idle;
    return;
  }
  rounds_left_ = max_failed_rounds;
  equal_rounds_ = 0;
  begin_round(Phase::confirming, asked());
}

void DeadlockDetector::end_confirming_round() {
  const std::optional<Deadlock> found = find_deadlock(suspect_, seen_, Activity::State::quiescent).deadlock;
  const auto all = [&](auto holds) {
    return std::ranges::all_of(found->processes, [&](Id who) { return holds(earlier_.at(who), seen_.at(who)); });
  };
  const bool unchanged = found && equal_rounds_ > 0 && found->processes == deadlock_.processes &&
                         all([](const Activity& before, const Activity& now) { return before.digest == now.digest; });
  if (!unchanged) {
    equal_rounds_ = found ? 1 : 0;
    --rounds_left_;
    earlier_ = seen_;
  } else if (all([](const Activity& before, const Activity& now) { return now.checked > before.taken; })) {
    ++equal_rounds_;
    earlier_ = seen_;
  } else if (++stale_rounds_ % max_failed_rounds == 0) {
    --rounds_left_;  // Some thread is not checking its condition, perhaps because it runs a signal handler.
  }
  if (found) deadlock_ = *found;

  if (equal_rounds_ == equal_rounds_needed) {
    // Tell the others first. Once this call has failed the cycle is gone, and they could no longer find it.
    begin_round(Phase::announcing, deadlock_.processes);
  } else if (rounds_left_ == 0) {
    describe_cycle();
  } else {
    begin_round(Phase::confirming, asked());
    next_round_ = Deadline(pause_between_rounds);
  }
}

/// Ends the search, unless describing a cycle needs more answers.
void DeadlockDetector::describe_cycle() {
  const DeadlockSearch found = described_ ? DeadlockSearch() : find_deadlock(suspect_, seen_, Activity::State::waiting);
  phase_ = ask_more(found) ? Phase::describing : Phase::idle;
  if (!found.deadlock || found.lasted < time_to_describe) return;
  described_ = true;
  log_warning(rank_map_.headline(
      subject_,
      fmt::format("warning: possible deadlock of {}, for {:.1f} s; only another thread or a timeout can end it{}",
                  rank_map_.introduce(culprits_of(rank_map_, *found.deadlock)), seconds(found.lasted),
                  cycle_text(rank_map_, found.deadlock->cycle))));
}

Failure deadlock_failure(const RankMap& rank_map, const std::string& subject, const Deadlock& deadlock) {
  const std::vector<int> culprits = culprits_of(rank_map, deadlock);
  const std::string text = fmt::format("deadlock of {}; no other thread can end it{}", rank_map.introduce(culprits),
                                       cycle_text(rank_map, deadlock.cycle));
  return {Fault::timeout, culprits, rank_map.headline(subject, text)};
}

}  // namespace colligo::fault
