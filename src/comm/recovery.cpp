// Going on without the ranks that are lost, and taking in their replacements.
#include <fmt/core.h>

#include <colligo/error.hpp>
#include <thread>

#include "comm/communicator.hpp"
#include "comm/rendezvous.hpp"
#include "fault/agree.hpp"
#include "fault/heartbeat.hpp"
#include "util/digest.hpp"
#include "util/rank_format.hpp"

namespace colligo::group {
namespace {

using namespace std::chrono_literals;

// A member's note in an agreement. One that shrinks gives the number of its last completed call instead.
constexpr std::int64_t has_regrown = -1;
constexpr std::int64_t has_not_regrown = -2;

enum class Prospect : std::uint8_t { unknown, wait, none, ready, no_store };

/// Whether exactly the ranks that `party` lacks wait in init.
bool replacements_wait(Store& store, const host::Party& party) {
  std::vector<int> ranks = party.members;
  for (const context::Card& card : context::waiting(store)) ranks.push_back(card.rank);
  std::ranges::sort(ranks);
  if (std::ranges::adjacent_find(ranks) == ranks.end()) return std::ssize(ranks) == party.job->size();
  context::call_again(store);  // One has died while it waited, and has been replaced in turn.
  return false;
}

}  // namespace

/// One agreement. Throws if the others go on without this rank.
health::Verdict State::confer(std::int64_t note) {
  health::Verdict verdict = reach_verdict(context_->office(), *link_, agreements_, note, *context_->options().timeout);
  if (!std::ranges::binary_search(verdict.ranks, link_->rank())) {
    const std::string text = fmt::format("{} is excluded: {} went on without it", link_->introduce(link_->rank()),
                                         name_ranks(verdict.ranks));
    throw Aborted(link_->headline("shrink", text), {link_->rank()});
  }
  ++agreements_;
  return verdict;
}

std::unique_lock<std::mutex> State::begin_recovery(const char* subject) {
  check_origin();
  std::unique_lock lock(recovering_, std::try_to_lock);
  const char* trouble = !lock || queue_->in_turn() ? "it cannot be called in the middle of another call"
                        : shrunk_                  ? "the group has been shrunk already; use the result of that"
                                                   : nullptr;
  if (trouble != nullptr) throw InvalidArgument(link_->headline(subject, trouble));
  const std::lock_guard guard(mutex_);
  if (shut_down_) throw Aborted(link_->headline(subject, "the group has been shut down"));
  return lock;
}

Group State::shrink() {
  const auto lock = begin_recovery("shrink");
  link_->abort("it is shrinking the group");
  queue_->close(link_->error());

  const std::int64_t completed = routes_.finished_calls(link_->completed());
  health::Verdict verdict;
  do {
    verdict = confer(completed);
  } while (std::ranges::any_of(verdict.notes, [](std::int64_t note) { return note < 0; }));  // Some were in `regrow`.
  shrunk_ = true;

  const host::Party& party = link_->party();
  Charter charter{context_, party.name, Digest().add(party.key).add("shrunk").value(), {}};
  charter.completed_calls = verdict.notes;
  std::set<int> left_out(party.members.begin(), party.members.end());
  for (const int rank : verdict.ranks) left_out.erase(charter.members.emplace_back(party.members[rank]));
  if (party.job->heartbeat) party.job->heartbeat->with([&](health::Monitor& monitor) { monitor.bypass(left_out); });
  return form_regardless(charter);
}

std::optional<Group> State::regrow(Duration patience) {
  const auto lock = begin_recovery("regrow");
  const host::Party& party = link_->party();
  const Deadline deadline(patience);
  std::string trouble = "the store cannot be reached";
  const auto look = [&] {
    try {
      if (party.size() == party.job->size()) return Prospect::none;
      if (replacements_wait(*context_->options().store, party)) return Prospect::ready;
      return deadline.passed() ? Prospect::none : Prospect::wait;
    } catch (const Error& error) {
      trouble += fmt::format(": {}", error.what());
      return Prospect::no_store;
    }
  };

  // A named reduction rather than a broadcast, which could pair with one of the caller's.
  const auto merge =
      Reduction::custom<Prospect>([](Prospect a, Prospect b) { return std::max(a, b); }, "Group::regrow");
  for (;; std::this_thread::sleep_for(tick)) {
    std::array prospect{link_->rank() == 0 ? look() : Prospect::unknown};
    run({Kind::all_reduce, prospect, prospect, merge});
    if (prospect[0] == Prospect::none) return std::nullopt;
    if (prospect[0] == Prospect::no_store) throw Error(link_->headline("regrow", trouble));
    if (prospect[0] == Prospect::ready) break;
    link_->check_interrupt();
  }

  // A rank lost meanwhile can leave some with the new group and some without, so they agree on which to go on with.
  std::optional<Group> whole;
  try {
    whole = form_world(context_->reunite());
  } catch (const Error& error) {
    const bool interrupted =
        dynamic_cast<const Aborted*>(&error) != nullptr && error.culprits() == std::vector{party.job->rank};
    if (interrupted) link_->abort("interrupted");
    if (link_->rank() == 0) host::warn(link_->headline("regrow", fmt::format("warning: in vain: {}", error.what())));
  }
  const health::Verdict verdict = confer(whole ? has_regrown : has_not_regrown);
  if (std::ranges::count(verdict.notes, has_regrown) == std::ssize(verdict.notes)) return whole;
  if (whole) whole->abort("not all of the job could join");
  raise_if(link_->error());
  context_->job()->board->go_on();
  return std::nullopt;
}

}  // namespace colligo::group
