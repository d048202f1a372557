#include "fault/hang_detector.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "fault/rpc_request.hpp"
#include "fault/wait_text.hpp"
#include "util/log.hpp"
#include "util/serialize.hpp"
#include "util/threads.hpp"
#include "util/wait.hpp"

namespace colligo::fault {
namespace {

using namespace std::chrono_literals;

/// A round of snapshot requests stops waiting for a rank that has not answered for this long.
constexpr Duration time_to_answer = 500ms;
/// The same for the final round, whose silent ranks are blamed. On a loaded host, a live rank may need this long.
constexpr Duration time_to_answer_finally = 3s;
/// About what it takes to ask one more rank.
constexpr Duration time_per_rank = 500us;
/// How long the final round may delay the timeout error.
constexpr Duration final_round_lasts = 5s;
/// A collective counts as moving for this long after its last progress.
constexpr Duration moving_lasts = 1s;
/// When to warn of a message that has a callback but no waiter, whose timeout does not run.
constexpr Duration longest_time_to_warn = 60s;
constexpr std::size_t max_missing = 1024;
constexpr std::size_t max_senders = 8;

}  // namespace

Duration time_to_warn(Duration timeout) { return std::min(timeout / 2, longest_time_to_warn); }

HangDetector::HangDetector(Config config)
    : config_(std::move(config)),
      rank_(config_.rank_map.rank_of(config_.rank_map.job->rank)),
      period_(
          std::max({std::min({config_.rank_map.job->host_timeout / 5, config_.timeout / 4, DeadlockDetector::period}),
                    5 * tick, 2 * time_per_rank * config_.rank_map.size()})),
      // Stagger the first round by rank, so that members which began to wait together do not all send requests.
      next_round_(period_ + period_ / 4 / config_.rank_map.size() * rank_),
      registration_(*config_.rank_map.job->registry,
                    {.wait = {config_.rank_map.context_id, config_.rank_map.name, config_.call, config_.subject, {}},
                     .shown = false,
                     .timeout = config_.timeout}) {}

/// Updates what other ranks are told about this wait, and returns that. Sets `lowest_asker` as `is_due` needs it.
Wait HangDetector::publish(const Moment& moment, std::optional<int>& lowest_asker) {
  counted_ = moment.counted.value_or(moment.lasted);
  if (std::exchange(progress_, moment.progress) != moment.progress) last_progress_ = moment.lasted;
  quiet_ = moment.lasted - last_progress_;
  return registration_.with([&](StatusRegistry::WaitEntry& entry) {
    entry.wait.missing = config_.rank_map.ids(moment.missing);
    entry.wait.missing.resize(std::min(entry.wait.missing.size(), max_missing));
    entry.wait.lasted = moment.lasted;
    entry.wait.moving = progress_ != 0 && (config_.call == Wait::message || quiet_ < moving_lasts);
    entry.wait.hint = moment.hint;
    entry.shown = moment.attended;
    entry.progress = progress_;
    entry.polled = Clock::now();
    lowest_asker = std::exchange(entry.lowest_asker, std::nullopt);
    return entry.wait;
  });
}

std::optional<Failure> HangDetector::announced_deadlock() {
  const auto deadlock = registration_.with([](const StatusRegistry::WaitEntry& entry) { return entry.deadlock; });
  if (!deadlock) return std::nullopt;
  return deadlock_failure(config_.rank_map, config_.subject, *deadlock);
}

std::optional<Failure> HangDetector::look_for_deadlock(const Moment& moment) {
  if (config_.call >= 0 && moment.attended) {
    if (!blocked_) blocked_.emplace(config_.rank_map.job->registry->threads(), false);
    blocked_->poll();
  }
  if (moment.seeks_deadlock && moment.lasted >= next_search_) {
    next_search_ = moment.lasted + std::max(period_, DeadlockDetector::period);
    if (!deadlock_detector_) deadlock_detector_.emplace(config_.rank_map, config_.call, config_.subject);
    deadlock_detector_->search();
  }
  if (const auto deadlock = deadlock_detector_ ? deadlock_detector_->poll_once() : std::nullopt) {
    return deadlock_failure(config_.rank_map, config_.subject, *deadlock);
  }
  // While this rank is still telling others, it must not stop on hearing from itself.
  return deadlock_detector_ && deadlock_detector_->announcing() ? std::nullopt : announced_deadlock();
}

bool HangDetector::is_warning_due(const Moment& moment) const {
  if (warned_) return false;
  return moment.attended ? counted_ >= time_to_warn(config_.timeout)
                         : moment.has_callback && moment.lasted >= longest_time_to_warn;
}

/// Whether to begin a round of snapshot requests. `lowest_asker` is a member that has sent one about the same call.
/// This rank leaves the rounds to it, unless both are running them and this rank is the lower.
bool HangDetector::is_due(const Moment& moment, std::optional<int> lowest_asker) {
  const Duration lasted = moment.lasted;
  const bool expired = counted_ >= config_.timeout;
  // With many possible senders, run rounds only for the warning and at the timeout. Such a recv fails early only if all
  // senders are frozen, which is too rare to justify polling them all.
  const bool many_senders = config_.call == Wait::message && moment.missing.size() > max_senders;
  if (many_senders && !is_warning_due(moment) && !expired) return false;

  if (config_.shared && lowest_asker && *lowest_asker != rank_ && (!query_ || *lowest_asker < rank_) && !expired) {
    defer(lasted);
  }
  // Over a slow link a round takes long, and must not hold up the final one.
  if (round_began_) return expired && !final_round_;
  if (lasted >= deferred_until_) return lasted >= next_round_ || expired;
  // The member that runs the rounds should have timed out by now.
  return counted_ - config_.timeout >= time_per_rank * config_.rank_map.size();
}

/// Stops this rank's rounds of snapshot requests for about two periods, because another member runs them.
void HangDetector::defer(Duration lasted) {
  deferred_until_ = lasted + 2 * period_ + time_to_answer;
  round_began_.reset();
  query_.reset();
  probe_.reset();
}

/// Whether a round that is due may begin. Before a rank starts running rounds for a collective, it asks its ancestors,
/// and defers if one of them waits in the same call. A rank that has timed out does not ask.
bool HangDetector::may_begin(const Wait& own) {
  if (config_.shared && config_.call != Wait::message && !query_ && counted_ < config_.timeout) {
    if (!probe_) probe_.emplace(config_.rank_map, rank_);
    const AncestorProbe::Result result = probe_->advance(own);
    if (result == AncestorProbe::Result::found) defer(own.lasted);
    if (result != AncestorProbe::Result::none) return false;
  }
  probe_.reset();
  return true;
}

void HangDetector::begin_round(const Wait& own) {
  const RankMap& rank_map = config_.rank_map;
  if (!query_) {
    scope_ = rank_map.job->registry->widest(rank_map.job);
    query_.emplace(*scope_, pack(RpcRequest{RpcRequest::Topic::snapshot, rank_map.context_id, config_.call, rank_}));
  }
  survey_ = {};
  members_.clear();
  final_round_ = counted_ >= config_.timeout;
  for (const Id who : own.missing) ask(who);
  const bool everyone = config_.call != Wait::message && (config_.shared || final_round_);
  for (int rank = 0; everyone && rank < rank_map.size(); ++rank) {
    // Start with the next rank, so that no rank gets all handshakes at once. If all members begin a round, each stops
    // asking once it hears that a lower rank is asking too.
    if (rank > 0) ask(rank_map.id((rank_ + rank) % rank_map.size()));
    if (rank != rank_ && config_.may_be_late && config_.may_be_late(rank)) members_.push_back(rank_map.id(rank));
  }
  round_began_ = own.lasted;
}

void HangDetector::ask(Id who) {
  if (const auto rank = scope_->ranks.find(who); rank != scope_->ranks.end()) return query_->ask(rank->second);
  survey_.seen.try_emplace(who);  // `who` is in another job and cannot be asked, so the search ends there.
}

/// Whether the round has waited long enough for `rank`.
bool HangDetector::is_silent(int rank, Duration silence) const {
  if (silence < time_to_answer) return false;
  if (!final_round_ || silence >= std::min(time_to_answer_finally, scope_->longest_silence())) return true;
  return scope_->is_local(rank) && is_stopped(scope_->peer_infos[rank].pid);
}

void HangDetector::listen(Duration spare) {
  for (const auto& [rank, bytes] : query_->advance(spare)) {
    survey_.seen[scope_->ids[rank]] = unpack<RankSnapshot>(bytes).value_or(RankSnapshot());
  }
  survey_.silent.clear();
  survey_.slow.clear();
  silences_.clear();
  for (auto [rank, silence] : query_->silences()) {
    const Id who = scope_->ids[rank];
    if (silence > Duration::zero() && scope_->loss(rank).peer_state != transport::PeerState::present) {
      survey_.gone.insert(who);
      query_->forget(rank);
      continue;
    }
    // Data that moves is a sign of life, and may be what holds the answer up. A frozen rank soon stops it.
    if (!scope_->is_local(rank)) silence = std::min(silence, quiet_ + 1ns);
    silences_.emplace(rank, silence);
    (is_silent(rank, silence) ? survey_.silent : survey_.slow).insert(who);
  }
}

/// Whether the timeout error can wait no longer for answers. If no data moves, someone is probably late. It then also
/// waits for a slow link, so that all hosts name the same ranks.
bool HangDetector::is_overdue(const Wait& own) const {
  const Duration excess = counted_ - config_.timeout;
  const Duration limit = final_round_lasts + time_per_rank * config_.rank_map.size();
  const auto is_past = [&](const auto& entry) { return excess >= limit + query_->allowance(entry.first); };
  return excess >= limit && (own.moving || std::ranges::all_of(silences_, is_past));
}

std::optional<Failure> HangDetector::poll_once(const Moment& moment) {
  std::optional<int> lowest_asker;
  const Wait own = publish(moment, lowest_asker);
  if (auto failure = look_for_deadlock(moment)) return failure;
  if (counted_ < config_.timeout) final_round_ = false;  // A message's waiter has given up.
  if (is_due(moment, lowest_asker) && may_begin(own)) begin_round(own);
  busy_ = false;
  if (!query_) return std::nullopt;

  // Collect answers between rounds too, so that an unanswered request is timed without gaps.
  const bool fresh_round = round_began_ && moment.lasted - *round_began_ < time_to_answer;
  listen(fresh_round ? moment.spare : Duration::zero());
  const bool overdue = is_overdue(own);
  const bool complete = round_began_ && (survey_.slow.empty() || overdue);
  busy_ = fresh_round && !complete;
  const bool frozen = std::ranges::any_of(
      silences_, [&](const auto& entry) { return entry.second >= config_.rank_map.job->longest_silence(); });
  // A host with a stopped rank must not wait for answers over a slow link, or the others would time out first, and
  // without that name.
  const auto is_known_or_far = [&](const auto& entry) {
    const auto [rank, silence] = entry;
    return survey_.silent.contains(scope_->ids[rank]) ||
           (!scope_->is_local(rank) && silence > Duration::zero() && silence < time_to_answer / 2);
  };
  const bool silent_at_timeout =
      final_round_ && !fresh_round && !survey_.silent.empty() && std::ranges::all_of(silences_, is_known_or_far);
  if (!complete && !frozen && !silent_at_timeout) return std::nullopt;

  const Diagnosis diagnosis = diagnose(config_.rank_map.id(rank_), own, members_, survey_);
  if (round_began_ && !diagnosis.unasked.empty() && !overdue) {
    for (const Id who : diagnosis.unasked) ask(who);
    busy_ = true;
    return std::nullopt;
  }
  if (auto failure = find_frozen(diagnosis, moment)) return failure;
  if (complete && final_round_) return time_out(diagnosis, own);
  if (complete) end_round(diagnosis, own, moment);
  return std::nullopt;
}

void HangDetector::end_round(const Diagnosis& diagnosis, const Wait& own, const Moment& moment) {
  const RankMap& rank_map = config_.rank_map;
  next_round_ = *std::exchange(round_began_, std::nullopt) + period_;
  const auto is_waiting = [&](Id who) { return survey_.seen.contains(who) && !survey_.seen.at(who).waits.empty(); };
  if (blocked_ && !diagnosis.under_way && moment.lasted >= next_search_ &&
      std::ranges::any_of(diagnosis.holders, is_waiting)) {
    next_search_ = moment.lasted + DeadlockDetector::period / 2;
    if (!deadlock_detector_) deadlock_detector_.emplace(rank_map, config_.call, config_.subject);
    deadlock_detector_->search(diagnosis.holders);
  }

  if (!is_warning_due(moment)) return;
  warned_ = true;
  const bool limited = moment.attended && config_.timeout != Duration::max();
  const std::string limit = limited ? fmt::format(" of {:g}", seconds(config_.timeout)) : "";
  log_warning(rank_map.headline(config_.subject,
                                fmt::format("warning: still waiting after {:.1f} s{} for {}{}",
                                            seconds(moment.attended ? counted_ : moment.lasted), limit,
                                            diagnosis.under_way ? "its data" : rank_map.introduce(culprits(diagnosis)),
                                            explain(diagnosis, own))));
}

std::set<int> HangDetector::frozen_ranks() const {
  std::set<Id> frozen;
  for (const auto& [rank, silence] : silences_) {
    if (silence >= scope_->longest_silence()) frozen.insert(scope_->ids[rank]);
  }
  if (frozen.empty()) return {};
  const std::vector<int> ranks = config_.rank_map.ranks_among(frozen);
  return {ranks.begin(), ranks.end()};
}

std::optional<Failure> HangDetector::find_frozen(const Diagnosis& diagnosis, const Moment& moment) const {
  const RankMap& rank_map = config_.rank_map;
  const Duration limit = rank_map.job->longest_silence();
  std::set<Id> silent;
  Duration longest{};
  for (const auto& [rank, silence] : silences_) {
    const Id who = scope_->ids[rank];
    if (!diagnosis.holders.contains(who) || !survey_.silent.contains(who)) continue;
    if (!final_round_ && silence < limit / 2) continue;
    silent.insert(who);
    longest = std::max(longest, silence);
  }
  // A recv from any source needs only one of them.
  const bool needed = config_.call != Wait::message || silent.size() == moment.missing.size();
  if (silent.empty() || (!final_round_ && (!needed || longest < limit))) return std::nullopt;
  const std::vector<int> ranks = rank_map.ranks_among(silent);
  const std::string text = fmt::format("{} {} frozen or cut off: no answer for {:.1f} s", rank_map.introduce(ranks),
                                       ranks.size() == 1 ? "is" : "are", seconds(longest));
  return Failure{Fault::unresponsive, ranks, rank_map.headline(config_.subject, text)};
}

Failure HangDetector::time_out(const Diagnosis& diagnosis, const Wait& own) const {
  const RankMap& rank_map = config_.rank_map;
  if (diagnosis.under_way) {
    const std::string text = fmt::format("timed out after {:g} s waiting for its data", seconds(config_.timeout));
    return {Fault::timeout, {}, rank_map.headline(config_.subject, text + explain(diagnosis, own))};
  }
  Failure failure = rank_map.late(config_.subject, culprits(diagnosis), config_.timeout);
  failure.text += explain(diagnosis, own);
  return failure;
}

/// The ranks to blame: the root causes, or the call's direct holders if no root cause is a member of this group.
std::vector<int> HangDetector::culprits(const Diagnosis& diagnosis) const {
  const std::vector<int> ranks = config_.rank_map.ranks_among(diagnosis.causes);
  return ranks.empty() ? config_.rank_map.ranks_among(diagnosis.holders) : ranks;
}

std::string HangDetector::explain(const Diagnosis& diagnosis, const Wait& own) const {
  const RankMap& rank_map = config_.rank_map;
  if (diagnosis.under_way) {
    return chain_text(rank_map, diagnosis.transfer) + "\n  no rank is known to be at fault; the transfer is slow";
  }
  std::string text =
      diagnosis.cycle.empty() ? chain_text(rank_map, diagnosis.chain) : cycle_text(rank_map, diagnosis.cycle);
  if (!diagnosis.root_cause.empty()) text += "\n  after " + diagnosis.root_cause;
  if (diagnosis.cycle.empty() && diagnosis.root_cause.empty()) text += "\n  " + explain_causes(diagnosis);
  return own.hint.empty() || text.find(own.hint) != std::string::npos ? text : text + "\n  " + own.hint;
}

std::string HangDetector::explain_causes(const Diagnosis& diagnosis) const {
  const auto any_in = [&](const std::set<Id>& set) {
    return std::ranges::any_of(diagnosis.causes, [&](Id who) { return set.contains(who); });
  };
  const bool one = diagnosis.causes.size() == 1;
  const std::string who = one ? process_name(config_.rank_map, *diagnosis.causes.begin()) : "some of them";
  if (any_in(survey_.gone)) return fmt::format("{} {} gone", who, one ? "has" : "have");
  if (any_in(survey_.silent) || any_in(survey_.slow)) return fmt::format("{} {} not answer", who, one ? "does" : "do");
  return fmt::format("{} alive, but not in a Colligo call", one ? who + " is" : "they are");
}

}  // namespace colligo::fault
