#include "fault/comm_state.hpp"

#include <fmt/core.h>

#include <colligo/error.hpp>

#include "bootstrap/secondary_failure.hpp"
#include "fault/heartbeat.hpp"
#include "util/rank_format.hpp"
#include "util/serialize.hpp"

namespace colligo::fault {
namespace {

using namespace std::chrono_literals;
using transport::PeerState;

// A stage is announced to other hosts as `(last call + 1) * stage_count + stage`.
constexpr std::int64_t stage_count = 3;

std::vector<int> ascending_set(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

}  // namespace

CommState::CommState(Setup setup)
    : setup_(std::move(setup)),
      rank_(rank_map().rank_of(rank_map().job->rank)),
      heartbeat_(rank_map().spans_hosts() ? rank_map().job->heartbeat.get() : nullptr),
      local_ranks_(size(), -1),
      layout_(nullptr, 1) {
  const PeerTable& job = *rank_map().job;
  for (int rank = 0; rank < size(); ++rank) {
    if (!job.is_local(members()[rank])) continue;
    local_ranks_[rank] = static_cast<int>(locals_.size());
    locals_.push_back(rank);
  }
  layout_ = shm::Layout(setup_.segment.get(), static_cast<int>(locals_.size()));
  const auto progress = [this] {
    return Progress{rank_map().context_id, name(),   std::max<std::int64_t>(call(), 0),
                    completed(),           failed(), recorder_.in_call(),
                    recorder_.latest()};
  };
  registration_.emplace(*job.registry, StatusRegistry::GroupEntry{&job, rank_map().context_id, progress});
  if (heartbeat_ == nullptr) return;

  const auto adopt = [this](const std::string& bytes) {
    if (const auto theirs = unpack<Failure>(bytes)) record(*theirs);
  };
  heartbeat_->with([&](FailureDetector& detector) { detector.join(rank_map().context_id, {adopt}); });
}

CommState::~CommState() {
  if (heartbeat_ != nullptr)
    heartbeat_->with([this](FailureDetector& detector) { detector.quit(rank_map().context_id); });
}

std::optional<Failure> CommState::failure() const {
  const int reporter = layout_.header().reporter.load(std::memory_order_acquire);
  if (reporter == 0) return std::nullopt;
  const shm::Report& report = layout_.member(reporter - 1).report;
  Failure first{report.fault, {}, report.text.data()};
  for (int rank = 0; rank < size(); ++rank) {
    if (report.culprits[rank]) first.culprits.push_back(rank);
  }
  return first;
}

/// Sends the group's failure to the other hosts, once. Every rank does this before it raises the failure, because it
/// may then exit, and the rank that reported the failure may have died before sending it.
void CommState::spread() const {
  if (heartbeat_ == nullptr || !failed()) return;
  std::call_once(spread_, [this] {
    heartbeat_->with([this](FailureDetector& detector) { detector.announce(rank_map().context_id, pack(*failure())); });
  });
}

std::exception_ptr CommState::error() const {
  std::optional<Failure> first = failure();
  if (!first) return nullptr;
  first->text += recorder_.quote();
  spread();
  const bool anothers = first->fault != Fault::mismatch && first->fault != Fault::timeout;
  if (anothers && !std::ranges::binary_search(first->culprits, rank())) bootstrap::report_secondary_failure();
  return first->error();
}

void CommState::publish_root_cause() const {
  StatusRegistry& registry = *rank_map().job->registry;
  if (registry.has_root_cause()) return;
  if (const auto first = failure()) {
    registry.publish_root_cause({rank_map().ids(first->culprits), first->text, first->fault == Fault::unresponsive});
  }
}

void CommState::record(const Failure& failure) {
  const std::lock_guard lock(reporting_);
  if (failed()) return;
  // Write this rank's own `Report` first, and then race to set `reporter`. A rank that dies halfway thus never
  // publishes a partial report.
  shm::Report& report = layout_.member(local_rank(rank())).report;
  report.fault = failure.fault;
  for (const int culprit : failure.culprits) {
    if (culprit >= 0 && culprit < size()) report.culprits.set(culprit);
  }
  clip(failure.text, report.text.size() - 1).copy(report.text.data(), report.text.size());
  int nobody = 0;
  layout_.header().reporter.compare_exchange_strong(nobody, local_rank(rank()) + 1, std::memory_order_acq_rel);
  wake_everyone();
}

void CommState::report(const Failure& failure) {
  record(failure);
  spread();
}

void CommState::fail(const Failure& failure) {
  report(failure);
  std::rethrow_exception(error());
}

void CommState::abort(const std::string& why) {
  const std::string text = fmt::format("{} aborted{}{}", introduce(rank()), why.empty() ? "" : ": ", why);
  report({Fault::aborted, {rank()}, headline({}, text)});
}

CommState::PeerStatus CommState::peer_status(int rank) const {
  // Read the process's state before its stage. If it shut the group down and then exited, the stage will show that.
  Loss loss = rank_map().job->loss(members()[rank]);
  if (local_rank(rank) >= 0)
    return {layout_.member(local_rank(rank)).stage.load(std::memory_order_acquire), std::move(loss)};
  return heartbeat_->with([&](const FailureDetector& detector) {
    const auto& stages = detector.group(rank_map().context_id).stages;
    const auto stage = stages.find(members()[rank]);
    const std::int64_t number = stage == stages.end() ? 0 : stage->second;
    return PeerStatus{static_cast<shm::Stage>(number % stage_count), std::move(loss), number / stage_count - 1};
  });
}

bool CommState::gone(int rank, shm::Stage stage) const {
  if (local_rank(rank) >= 0) {  // Each send asks, so this builds no `PeerStatus`.
    return rank_map().job->liveness->presence(members()[rank]) > Presence::present ||
           layout_.member(local_rank(rank)).stage.load(std::memory_order_acquire) >= stage;
  }
  const PeerStatus now = peer_status(rank);
  return now.stage >= stage || now.loss.peer_state != PeerState::present;
}

bool CommState::may_have_sent(int rank) const {
  const PeerStatus now = peer_status(rank);
  return now.stage == shm::Stage::open ? now.loss.peer_state != PeerState::present : now.last_call >= call();
}

bool CommState::died(int rank) const {
  const PeerStatus now = peer_status(rank);
  return now.stage == shm::Stage::open && now.loss.peer_state > PeerState::left;
}

CommState::RemoteLosses CommState::remote_losses() const {
  RemoteLosses found;
  if (heartbeat_ == nullptr ||
      heartbeat_->with([](const FailureDetector& detector) { return detector.losses().empty(); })) {
    return found;
  }
  for (int rank = 0; rank < size(); ++rank) {
    if (!died(rank)) continue;
    found.ended.push_back(rank);
    found.any_cut_off = found.any_cut_off || cut_off(rank);
  }
  return found;
}

Failure CommState::lost(const std::string& subject, std::vector<int> ranks) const {
  // Find out whether a whole host has stopped answering. A refused connection shows that the host is up, while a
  // timeout or a missing route does not.
  const bool silence = std::ranges::any_of(ranks, [this](int rank) {
    const Loss loss = peer_status(rank).loss;
    return loss.peer_state == PeerState::cut_off ||
           (loss.peer_state == PeerState::unreachable && control::is_silence(loss.error));
  });
  if (silence) std::ranges::copy(remote_losses().ended, std::back_inserter(ranks));  // Name all ranks of the lost host.

  std::string text;
  std::string cause;
  bool unresponsive = silence;
  std::vector<int> culprits;
  for (const int rank : ascending_set(std::move(ranks))) {
    const PeerStatus now = peer_status(rank);
    const std::string how = !died(rank)                                     ? "has left the group"
                            : now.loss.peer_state == PeerState::died        ? "has died or exited"
                            : now.loss.peer_state == PeerState::unreachable ? "has died, or " + now.loss.reason
                                                                            : now.loss.reason;
    text += fmt::format("{}{} {}", text.empty() ? "" : "; ", introduce(rank), how);

    // If `rank` left because of an error in another group, blame that error's culprits instead, provided that some of
    // them are members of this group.
    const auto root_cause = cut_off(rank) ? std::nullopt : rank_map().job->root_cause(members()[rank]);
    const auto others = root_cause ? rank_map().ranks_among({root_cause->culprits.begin(), root_cause->culprits.end()})
                                   : std::vector<int>();
    std::ranges::copy(others.empty() ? std::vector{rank} : others, std::back_inserter(culprits));
    if (root_cause) cause = "\n  after " + root_cause->text;
    if (root_cause && !others.empty() && root_cause->unresponsive) unresponsive = true;
  }
  return {unresponsive ? Fault::unresponsive : Fault::peer_lost, ascending_set(std::move(culprits)),
          headline(subject, text + cause)};
}

Failure CommState::connection_failure(const std::string& subject, int other, const std::string& reason) const {
  const std::string text = fmt::format("{}, seen from host {}: {}", introduce(other),
                                       rank_map().job->peer_infos[members()[rank()]].host, reason);
  return {Fault::peer_lost, {other}, headline(subject, text)};
}

void CommState::advance(shm::Stage stage) {
  layout_.member(local_rank(rank())).stage.store(stage, std::memory_order_release);
  layout_.header().step_done.notify();
  if (heartbeat_ == nullptr) return;
  spread();  // Send any failure first, so that peers see the cause before the shutdown.
  const std::int64_t number = (call() + 1) * stage_count + static_cast<int>(stage);
  heartbeat_->with([&](FailureDetector& detector) { detector.advance(rank_map().context_id, number); });
}

void CommState::check_interrupt() const {
  if (setup_.interrupted && !on_library_thread() && setup_.interrupted()) {
    throw Aborted(headline({}, "interrupted"), {rank()});
  }
}

SpinPolicy CommState::spin_policy() const {
  // Do not spin when cores are oversubscribed: that takes the core from the rank being waited for. The library's own
  // threads skip the yield phase, which would take the core from the caller's computation.
  return {.spin = is_oversubscribed() ? 0us : 30us, .yield = on_library_thread() ? 0us : 1000us};
}

void CommState::wake_everyone() const {
  layout_.header().step_done.notify();
  for (const int rank : locals_) setup_.wake_messages(members()[rank]);
}

}  // namespace colligo::fault
