#include "fault/comm_state.hpp"

#include <fmt/core.h>

#include <cerrno>
#include <colligo/error.hpp>
#include <system_error>

#include "bootstrap/secondary_failure.hpp"
#include "fault/heartbeat.hpp"
#include "util/rank_format.hpp"
#include "util/serialize.hpp"

namespace colligo::host {
namespace {

using namespace std::chrono_literals;
using health::Fate;
using health::Monitor;

std::vector<int> ascending_set(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

}  // namespace

Link::Link(Setup setup)
    : setup_(std::move(setup)),
      rank_(party().rank_of(party().job->rank)),
      heartbeat_(party().spans_hosts() ? party().job->heartbeat.get() : nullptr),
      seats_(size(), -1),
      layout_(nullptr, 1) {
  const Job& job = *party().job;
  for (int rank = 0; rank < size(); ++rank) {
    if (!job.is_local(members()[rank])) continue;
    seats_[rank] = static_cast<int>(locals_.size());
    locals_.push_back(rank);
  }
  layout_ = Layout(setup_.segment.get(), static_cast<int>(locals_.size()));
  const auto progress = [this] {
    return health::Progress{party().key,      name(),   std::max<std::int64_t>(call(), 0),
                            completed(),      failed(), journal_.in_call(),
                            journal_.latest()};
  };
  pin_.emplace(*job.board, Board::GroupEntry{&job, party().key, progress});
  if (heartbeat_ == nullptr) return;

  const auto adopt = [this](const std::string& bytes) {
    if (const auto theirs = unpack<Failure>(bytes)) record(*theirs);
  };
  heartbeat_->with([&](Monitor& monitor) { monitor.join(party().key, {adopt}); });
}

Link::~Link() {
  if (heartbeat_ != nullptr) heartbeat_->with([this](Monitor& monitor) { monitor.quit(party().key); });
}

std::optional<Failure> Link::failure() const {
  const int reporter = layout_.commons().reporter.load(std::memory_order_acquire);
  if (reporter == 0) return std::nullopt;
  const Report& report = layout_.member(reporter - 1).report;
  Failure first{report.fault, {}, report.text.data()};
  for (int rank = 0; rank < size(); ++rank) {
    if (report.culprits[rank]) first.culprits.push_back(rank);
  }
  return first;
}

/// Whoever learns of the failure may exit, so other hosts must hear of it first, even if its reporter has died.
void Link::spread() const {
  if (heartbeat_ == nullptr || !failed()) return;
  std::call_once(spread_, [this] {
    heartbeat_->with([this](Monitor& monitor) { monitor.announce(party().key, pack(*failure())); });
  });
}

std::exception_ptr Link::error() const {
  std::optional<Failure> first = failure();
  if (!first) return nullptr;
  first->text += journal_.quote();
  spread();
  const bool anothers = first->fault != Fault::mismatch && first->fault != Fault::timeout;
  if (anothers && !std::ranges::binary_search(first->culprits, rank())) rendezvous::declare_bystander();
  return first->error();
}

void Link::excuse() const {
  Board& board = *party().job->board;
  if (board.excused()) return;
  if (const auto first = failure()) board.excuse({party().ids(first->culprits), first->text});
}

void Link::record(const Failure& failure) {
  const std::lock_guard lock(reporting_);
  if (failed()) return;
  // Each rank writes a report of its own before it claims to be first, so dying halfway leaves none torn.
  Report& report = layout_.member(seat(rank())).report;
  report.fault = failure.fault;
  for (const int culprit : failure.culprits) {
    if (culprit >= 0 && culprit < size()) report.culprits.set(culprit);
  }
  clip(failure.text, report.text.size() - 1).copy(report.text.data(), report.text.size());
  int nobody = 0;
  layout_.commons().reporter.compare_exchange_strong(nobody, seat(rank()) + 1, std::memory_order_acq_rel);
  wake_everyone();
}

void Link::report(const Failure& failure) {
  record(failure);
  spread();
}

void Link::fail(const Failure& failure) {
  report(failure);
  std::rethrow_exception(error());
}

void Link::abort(const std::string& why) {
  const std::string text = fmt::format("{} aborted{}{}", introduce(rank()), why.empty() ? "" : ": ", why);
  report({Fault::aborted, {rank()}, headline({}, text)});
}

Link::Standing Link::standing(int rank) const {
  // The process first: if it shut the group down before it ended, the stage then shows that.
  health::Loss loss = party().job->loss(members()[rank]);
  if (seat(rank) >= 0) return {layout_.member(seat(rank)).stage.load(std::memory_order_acquire), std::move(loss)};
  return heartbeat_->with([&](const Monitor& monitor) {
    const auto& stages = monitor.group(party().key).stages;
    const auto stage = stages.find(members()[rank]);
    return Standing{stage == stages.end() ? Stage::open : static_cast<Stage>(stage->second), std::move(loss)};
  });
}

bool Link::gone(int rank, Stage stage) const {
  const Standing now = standing(rank);
  return now.stage >= stage || now.loss.fate != Fate::present;
}

bool Link::died(int rank) const {
  const Standing now = standing(rank);
  return now.stage == Stage::open && now.loss.fate > Fate::left;
}

Link::Casualties Link::casualties() const {
  Casualties found;
  if (heartbeat_ == nullptr || heartbeat_->with([](const Monitor& monitor) { return monitor.losses().empty(); })) {
    return found;
  }
  for (int rank = 0; rank < size(); ++rank) {
    if (!died(rank)) continue;
    found.ended.push_back(rank);
    found.any_cut_off = found.any_cut_off || cut_off(rank);
  }
  return found;
}

Failure Link::lost(const std::string& subject, std::vector<int> ranks) const {
  // A dial that is refused has found the host, if not the process. One that times out has found neither.
  const bool silence = std::ranges::any_of(ranks, [this](int rank) {
    const health::Loss loss = standing(rank).loss;
    const auto says = [&](int error) {
      return loss.reason.find(std::generic_category().message(error)) != std::string::npos;
    };
    return loss.fate == Fate::cut_off || (loss.fate == Fate::unreachable && (says(ETIMEDOUT) || says(EHOSTUNREACH)));
  });
  if (silence) std::ranges::copy(casualties().ended, std::back_inserter(ranks));  // A host goes with all of its ranks.

  std::string text;
  std::string cause;
  std::vector<int> culprits;
  for (const int rank : ascending_set(std::move(ranks))) {
    const Standing now = standing(rank);
    const std::string how = !died(rank)                          ? "has left the group"
                            : now.loss.fate == Fate::died        ? "has died or exited"
                            : now.loss.fate == Fate::unreachable ? "has died, or " + now.loss.reason
                                                                 : now.loss.reason;
    text += fmt::format("{}{} {}", text.empty() ? "" : "; ", introduce(rank), how);

    // One that went because of an error in another group passes the blame on, as far as members can take it.
    const auto excuse = cut_off(rank) ? std::nullopt : party().job->excuse(members()[rank]);
    const auto others =
        excuse ? party().ranks_among({excuse->culprits.begin(), excuse->culprits.end()}) : std::vector<int>();
    std::ranges::copy(others.empty() ? std::vector{rank} : others, std::back_inserter(culprits));
    if (excuse) cause = "\n  after " + excuse->text;
  }
  return {silence ? Fault::unresponsive : Fault::peer_lost, ascending_set(std::move(culprits)),
          headline(subject, text + cause)};
}

Failure Link::severed(const std::string& subject, int other, const std::string& reason) const {
  const std::string text = fmt::format("{}, seen from host {}: {}", introduce(other),
                                       party().job->identities[members()[rank()]].host, reason);
  return {Fault::peer_lost, {other}, headline(subject, text)};
}

void Link::advance(Stage stage) {
  layout_.member(seat(rank())).stage.store(stage, std::memory_order_release);
  wake_everyone();
  if (heartbeat_ == nullptr) return;
  spread();  // A failure, which is the cause, goes before the departure that follows from it.
  heartbeat_->with([&](Monitor& monitor) { monitor.advance(party().key, static_cast<int>(stage)); });
}

void Link::check_interrupt() const {
  if (setup_.interrupted && !on_library_thread() && setup_.interrupted()) {
    throw Aborted(headline({}, "interrupted"), {rank()});
  }
}

Pace Link::pace() const {
  // A spinner keeps its core from the rank that it waits for when cores are short, and one of the library's own
  // threads that stays awake for long keeps it from the caller's computation.
  return {.spin = crowded_.load(std::memory_order_relaxed) ? 0us : 30us, .yield = on_library_thread() ? 0us : 1000us};
}

void Link::wake_everyone() const {
  layout_.commons().steps.ring();
  for (int seat = 0; seat < std::ssize(locals_); ++seat) layout_.member(seat).mail.ring();
}

}  // namespace colligo::host
