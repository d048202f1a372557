// `shrink`, which continues without lost ranks, and `regrow`, which admits their replacements.
#include <fmt/core.h>

#include <colligo/error.hpp>
#include <thread>

#include "comm/communicator.hpp"
#include "comm/rendezvous.hpp"
#include "fault/agree.hpp"
#include "fault/heartbeat.hpp"
#include "util/digest.hpp"
#include "util/log.hpp"
#include "util/rank_format.hpp"

namespace colligo::comm {
namespace {

using namespace std::chrono_literals;

// Each member contributes one number, its note, to an agreement. `regrow` contributes one of these, and `shrink` the
// number of the member's last completed call, which is never negative.
constexpr std::int64_t has_regrown = -1;
constexpr std::int64_t has_not_regrown = -2;

enum class Prospect : std::uint8_t { unknown, wait, none, ready, no_store };

/// Whether the ranks that are waiting in init are exactly those that `rank_map` lacks.
bool replacements_wait(Store& store, const fault::RankMap& rank_map) {
  std::vector<int> ranks = rank_map.members;
  for (const PeerRecord& record : waiting(store)) ranks.push_back(record.rank);
  std::ranges::sort(ranks);
  if (std::ranges::adjacent_find(ranks) == ranks.end()) return std::ssize(ranks) == rank_map.job->size();
  // A rank is listed twice: one replacement died while it waited, and was itself replaced. Restart the round to drop
  // it.
  restart_rendezvous(store);
  return false;
}

}  // namespace

/// Runs one agreement on who is alive, contributing `note`. Throws Aborted if the decision excludes this rank.
fault::Decision Communicator::agree_on_survivors(std::int64_t note) {
  fault::Decision decision =
      fault::agree(runtime_->control_service(), *comm_state_, agreements_, note, comm_state_->timeout());
  if (!decision.contains(comm_state_->rank())) {
    const std::string text = fmt::format("{} is excluded: {} went on without it",
                                         comm_state_->introduce(comm_state_->rank()), name_ranks(decision.ranks()));
    throw Aborted(comm_state_->headline("shrink", text), {comm_state_->rank()});
  }
  ++agreements_;
  return decision;
}

std::unique_lock<std::mutex> Communicator::begin_recovery(const char* subject) {
  check_not_forked();
  std::unique_lock lock(recovering_, std::try_to_lock);
  const char* trouble = !lock || queue_->inside_collective() ? "it cannot be called in the middle of another call"
                        : shrunk_ ? "the group has been shrunk already; use the result of that"
                                  : nullptr;
  if (trouble != nullptr) throw InvalidArgument(comm_state_->headline(subject, trouble));
  const std::lock_guard guard(mutex_);
  if (shut_down_) throw Aborted(comm_state_->headline(subject, "the group has been shut down"));
  return lock;
}

/// Has the failure detector route its gossip around this group's ranks that are not among `members`.
void Communicator::bypass_all_but(const std::vector<int>& members) const {
  const fault::RankMap& rank_map = comm_state_->rank_map();
  if (!rank_map.job->heartbeat) return;
  std::set<int> left_out(rank_map.members.begin(), rank_map.members.end());
  for (const int member : members) left_out.erase(member);
  rank_map.job->heartbeat->with([&](fault::FailureDetector& detector) { detector.bypass(left_out); });
}

Group Communicator::shrink() {
  const auto lock = begin_recovery("shrink");
  comm_state_->abort("it is shrinking the group");
  queue_->close(comm_state_->error());

  const std::int64_t completed = routes_.finished_calls(comm_state_->completed());
  fault::Decision decision;
  do {
    decision = agree_on_survivors(completed);
  } while (
      std::ranges::any_of(decision.notes(), [](std::int64_t note) { return note < 0; }));  // Some were in `regrow`.
  shrunk_ = true;

  const fault::RankMap& rank_map = comm_state_->rank_map();
  CommConfig config{runtime_, rank_map.name,          Digest().add(rank_map.context_id).add("shrunk").value(),
                    {},       comm_state_->timeout(), comm_state_->placement_invariant()};
  config.completed_calls = decision.notes();
  for (const int rank : decision.ranks()) config.members.push_back(rank_map.members[rank]);
  bypass_all_but(config.members);
  return form_even_if_failed(config);
}

std::optional<Group> Communicator::regrow(Duration patience) {
  const auto lock = begin_recovery("regrow");
  const fault::RankMap& rank_map = comm_state_->rank_map();
  const Deadline deadline(patience);
  std::string trouble = "the store cannot be reached";
  const auto look = [&] {
    try {
      if (rank_map.size() == rank_map.job->size()) return Prospect::none;
      if (replacements_wait(*runtime_->options().store, rank_map)) return Prospect::ready;
      return deadline.passed() ? Prospect::none : Prospect::wait;
    } catch (const Error& error) {
      trouble += fmt::format(": {}", error.what());
      return Prospect::no_store;
    }
  };

  // Share rank 0's answer by a named reduction. A broadcast could match one that another rank's program made.
  const auto merge =
      Reduction::custom<Prospect>([](Prospect a, Prospect b) { return std::max(a, b); }, "Group::regrow");
  for (;; std::this_thread::sleep_for(tick)) {
    std::array prospect{comm_state_->rank() == 0 ? look() : Prospect::unknown};
    run({Kind::all_reduce, prospect, prospect, merge});
    if (prospect[0] == Prospect::none) return std::nullopt;
    if (prospect[0] == Prospect::no_store) throw Error(comm_state_->headline("regrow", trouble));
    if (prospect[0] == Prospect::ready) break;
    comm_state_->check_interrupt();
  }

  // Try to create the whole group, and then agree on whether every member succeeded. If a rank is lost meanwhile, some
  // members may have the new group and others not.
  std::optional<Group> whole;
  try {
    whole = form_world(runtime_->rejoin());
  } catch (const Error& error) {
    const bool interrupted =
        dynamic_cast<const Aborted*>(&error) != nullptr && error.culprits() == std::vector{rank_map.job->rank};
    if (interrupted) comm_state_->abort("interrupted");
    if (comm_state_->rank() == 0)
      log_warning(comm_state_->headline("regrow", fmt::format("warning: the attempt failed: {}", error.what())));
  }
  const std::vector<std::int64_t> notes = agree_on_survivors(whole ? has_regrown : has_not_regrown).notes();
  if (std::ranges::count(notes, has_regrown) == std::ssize(notes)) return whole;
  if (whole) whole->abort("not all of the job could join");
  raise_if(comm_state_->error());
  runtime_->job()->registry->go_on();
  return std::nullopt;
}

}  // namespace colligo::comm
