#include "fault/hang_detector.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "fault/rpc_request.hpp"
#include "util/log.hpp"
#include "util/serialize.hpp"
#include "util/wait.hpp"

namespace colligo::fault {
namespace {

using namespace std::chrono_literals;

/// A round of snapshot requests stops waiting for a rank that has not answered for this long.
constexpr Duration time_to_answer = 500ms;
/// About what it takes to ask one more rank.
constexpr Duration time_per_rank = 500us;
/// How long the last round may delay the timeout error.
constexpr Duration last_round = 5s;
constexpr std::size_t max_missing = 1024;
constexpr std::size_t max_senders = 8;
constexpr std::size_t max_steps = 8;

}  // namespace

Duration time_to_warn(Duration timeout) { return std::min<Duration>(timeout / 2, 60s); }

HangDetector::HangDetector(Config config)
    : config_(std::move(config)),
      rank_(config_.rank_map.rank_of(config_.rank_map.job->rank)),
      period_(std::max({std::min(config_.rank_map.job->host_timeout / 5, config_.timeout / 4), 5 * tick,
                        2 * time_per_rank * config_.rank_map.size()})),
      // Stagger the first round by rank, so that members which began to wait together do not all send requests.
      next_round_(period_ + period_ / 4 / config_.rank_map.size() * rank_),
      registration_(*config_.rank_map.job->registry,
                    {{config_.rank_map.context_id, config_.rank_map.name, config_.call, config_.subject, {}}}) {}

/// Whether to begin a round of snapshot requests. `rival` is another member that has sent one about the same call. This
/// rank leaves the rounds to `rival`, unless both are running them and this rank is the lower.
bool HangDetector::is_due(const Moment& moment, std::optional<int> rival) {
  const Duration lasted = moment.lasted;
  // With many possible senders, run rounds only for the warning and at the timeout. Such a recv fails early only if all
  // senders are frozen, which is too rare to justify polling them all.
  const bool warning_due = moment.attended && !warned_ && lasted >= time_to_warn(config_.timeout);
  const bool many_senders = config_.call == Wait::message && moment.missing.size() > max_senders;
  if (many_senders && !warning_due && lasted < config_.timeout) return false;

  if (config_.shared && rival && *rival != rank_ && (!fanout_ || *rival < rank_) && lasted < config_.timeout) {
    rival_heard_until_ = lasted + 2 * period_ + time_to_answer;
    round_began_.reset();
    fanout_.reset();
  }
  if (round_began_) return false;
  if (lasted >= rival_heard_until_) return lasted >= std::min(next_round_, config_.timeout);
  return lasted - config_.timeout >=
         time_per_rank * config_.rank_map.size();  // The rival should have timed out by now.
}

void HangDetector::begin_round(const Wait& own) {
  const RankMap& rank_map = config_.rank_map;
  if (!fanout_) {
    scope_ = rank_map.job->registry->widest(rank_map.job);
    fanout_.emplace(
        scope_->fanout(pack(RpcRequest{RpcRequest::Topic::snapshot, rank_map.context_id, config_.call, rank_})));
  }
  survey_ = {};
  members_.clear();
  for (const Id who : own.missing) ask(who);
  const bool everyone = config_.call != Wait::message && (config_.shared || own.lasted >= config_.timeout);
  for (int rank = 0; everyone && rank < rank_map.size(); ++rank) {
    if (rank == rank_) continue;
    ask(rank_map.id(rank));
    if (config_.may_be_late && config_.may_be_late(rank)) members_.push_back(rank_map.id(rank));
  }
  round_began_ = own.lasted;
}

void HangDetector::ask(Id who) {
  if (const auto rank = scope_->ranks.find(who); rank != scope_->ranks.end()) return fanout_->ask(rank->second);
  survey_.seen.try_emplace(who);  // `who` is in another job and cannot be asked, so the search ends there.
}

void HangDetector::listen(Duration spare) {
  for (const auto& [rank, bytes] : fanout_->advance(spare)) {
    survey_.seen[scope_->ids[rank]] = unpack<RankSnapshot>(bytes).value_or(RankSnapshot());
    survey_.silent.erase(scope_->ids[rank]);
  }
  busy_ = false;
  for (const auto& [rank, silence] : fanout_->silences()) {
    if (silence > Duration::zero() && scope_->loss(rank).peer_state != transport::PeerState::present) {
      survey_.gone.insert(scope_->ids[rank]);
      fanout_->forget(rank);
    } else if (silence >= time_to_answer) {
      survey_.silent.insert(scope_->ids[rank]);
    } else {
      busy_ = true;
    }
  }
}

std::optional<Failure> HangDetector::poll_once(const Moment& moment) {
  const RankMap& rank_map = config_.rank_map;
  Wait own;
  const std::optional<int> rival = registration_.with([&](StatusRegistry::WaitEntry& entry) {
    entry.wait.missing = rank_map.ids(moment.missing);
    entry.wait.missing.resize(std::min(entry.wait.missing.size(), max_missing));
    entry.wait.lasted = moment.lasted;
    entry.shown = moment.attended;
    own = entry.wait;
    return std::exchange(entry.rival, std::nullopt);
  });
  if (is_due(moment, rival)) begin_round(own);
  busy_ = false;
  if (!fanout_) return std::nullopt;

  // Collect answers between rounds too, so that an unanswered request is timed without gaps.
  listen(round_began_ ? moment.spare : Duration::zero());
  const bool overdue = moment.lasted - config_.timeout >= last_round + time_per_rank * rank_map.size();
  if (busy_ && !overdue) return std::nullopt;
  const bool frozen = std::ranges::any_of(
      fanout_->silences(), [&](const auto& entry) { return entry.second >= rank_map.job->longest_silence(); });
  if (!round_began_ && !frozen) return std::nullopt;

  const Diagnosis diagnosis = diagnose(rank_map.id(rank_), own, members_, survey_);
  if (round_began_ && !diagnosis.unasked.empty() && !overdue) {
    for (const Id who : diagnosis.unasked) ask(who);
    busy_ = true;
    return std::nullopt;
  }
  if (auto failure = conclude(diagnosis, moment)) return failure;
  if (!round_began_) return std::nullopt;

  next_round_ = *std::exchange(round_began_, std::nullopt) + period_;
  if (moment.attended && moment.lasted >= time_to_warn(config_.timeout) && !std::exchange(warned_, true)) {
    log_warning(rank_map.headline(
        config_.subject,
        fmt::format("warning: still waiting after {:.1f} s of {:g} for {}{}", seconds(moment.lasted),
                    seconds(config_.timeout), rank_map.introduce(culprits(diagnosis)), explain(diagnosis))));
  }
  return std::nullopt;
}

std::optional<Failure> HangDetector::conclude(const Diagnosis& diagnosis, const Moment& moment) const {
  const RankMap& rank_map = config_.rank_map;
  // Report a timeout only from a round that began after the timeout: earlier answers are out of date.
  const bool expired = round_began_ && *round_began_ >= config_.timeout;
  const Duration limit = rank_map.job->longest_silence();
  std::set<Id> silent;
  Duration longest{};
  for (const auto& [rank, silence] : fanout_->silences()) {
    const Id who = scope_->ids[rank];
    if (!diagnosis.holders.contains(who) || silence < (expired ? time_to_answer : limit / 2)) continue;
    silent.insert(who);
    longest = std::max(longest, silence);
  }
  // A recv from any source needs only one of them.
  const bool needed = config_.call != Wait::message || silent.size() == moment.missing.size();
  if (!silent.empty() && (expired || (needed && longest >= limit))) {
    const std::vector<int> ranks = rank_map.ranks_among(silent);
    const std::string text = fmt::format("{} {} frozen or cut off: no answer for {:.1f} s", rank_map.introduce(ranks),
                                         ranks.size() == 1 ? "is" : "are", seconds(longest));
    return Failure{Fault::unresponsive, ranks, rank_map.headline(config_.subject, text)};
  }
  if (!expired) return std::nullopt;
  Failure failure = rank_map.late(config_.subject, culprits(diagnosis), config_.timeout);
  failure.text += explain(diagnosis);
  return failure;
}

/// The ranks to blame: the root causes, or the call's direct holders if no root cause is a member of this group.
std::vector<int> HangDetector::culprits(const Diagnosis& diagnosis) const {
  const std::vector<int> ranks = config_.rank_map.ranks_among(diagnosis.causes);
  return ranks.empty() ? config_.rank_map.ranks_among(diagnosis.holders) : ranks;
}

std::string HangDetector::explain(const Diagnosis& diagnosis) const {
  std::string text = diagnosis.cycle.empty() ? "" : "\n  ranks wait for each other in a cycle:";
  const auto& steps = diagnosis.cycle.empty() ? diagnosis.chain : diagnosis.cycle;
  for (std::size_t i = 0; i < std::min(steps.size(), max_steps); ++i) {
    text += fmt::format("\n  {} waits in group \"{}\", {}, for {}", name(steps[i].who), steps[i].where.name,
                        steps[i].where.subject, name(steps[i].next));
  }
  if (steps.size() > max_steps) text += "\n  ...";
  if (!diagnosis.root_cause.empty()) text += "\n  after " + diagnosis.root_cause;
  if (!diagnosis.cycle.empty() || !diagnosis.root_cause.empty()) return text;

  const auto count_in = [&](const std::set<Id>& set) {
    return std::ranges::count_if(diagnosis.causes, [&](Id who) { return set.contains(who); });
  };
  const bool one = diagnosis.causes.size() == 1;
  const std::string who = one ? name(*diagnosis.causes.begin()) : "some of them";
  if (count_in(survey_.gone) > 0) return text + fmt::format("\n  {} {} gone", who, one ? "has" : "have");
  if (count_in(survey_.silent) > 0) return text + fmt::format("\n  {} {} not answer", who, one ? "does" : "do");
  return text + fmt::format("\n  {} alive, but not in a Colligo call", one ? who + " is" : "they are");
}

/// Names `who` for an error text: by its rank in this group if it is a member, and otherwise by its rank in the job.
std::string HangDetector::name(Id who) const {
  if (const std::vector<int> ranks = config_.rank_map.ranks_among({who}); !ranks.empty()) {
    return fmt::format("rank {}", ranks.front());
  }
  const auto rank = scope_->ranks.find(who);
  if (rank == scope_->ranks.end()) return "a process of another job";
  return fmt::format("the job's rank {} {}", rank->second, scope_->peer_infos[rank->second].whereabouts(0, 0));
}

}  // namespace colligo::fault
