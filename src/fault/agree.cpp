// Runs the state machines of health/agreement.hpp over the ranks' clerks. They alone keep the verdict safe; all that
// is decided here is who proposes, and for how long it waits for whom.
#include "fault/agree.hpp"

#include <fmt/core.h>

#include <colligo/error.hpp>

#include "fault/hang_detector.hpp"
#include "fault/heartbeat.hpp"
#include "util/digest.hpp"
#include "util/serialize.hpp"

namespace colligo::group {
namespace {

using namespace std::chrono_literals;
using health::Fate;
using health::Motion;
using health::Proposer;
using health::Verdict;
using health::Voter;

/// For a rank that the group's failure has named already.
constexpr Duration last_chance = 100ms;
constexpr Duration time_per_ping = 1ms;

class Council {
 public:
  Council(context::Office& office, host::Link& link, std::int64_t number, Duration timeout)
      : office_(office),
        link_(link),
        party_(link.party()),
        job_(*party_.job),
        number_(number),
        timeout_(timeout),
        pin_(*job_.board, {{party_.key, party_.name, health::Wait::shrink, "shrink", {}}}) {
    for (int rank = 0; rank < party_.size(); ++rank) ranks_[party_.members[rank]] = rank;
  }

  Verdict run(std::int64_t note) {
    own_voter([&](Voter& voter) {
      voter.note = note;
      voter.unheard.clear();
    });
    if (const auto failure = link_.failure();
        failure && failure->fault != host::Fault::mismatch && failure->fault != host::Fault::aborted) {
      suspects_.insert(failure->culprits.begin(), failure->culprits.end());
    }
    try {
      // The lowest rank that takes part proposes, until another outbids it.
      for (int leader = 0; !verdict(); leader = std::min(leader + 1, link_.rank())) {
        if (leader != link_.rank()) {
          if (!suspects_.contains(leader)) follow(leader, false);
        } else if (const health::Ballot rival = propose(); rival != health::no_ballot) {
          follow(static_cast<int>(rival % party_.size()), true);
        }
      }
    } catch (...) {
      own_voter([](Voter& voter) { voter.note.reset(); });
      throw;
    }
    return *verdict();
  }

 private:
  template <class Action>
  std::invoke_result_t<Action, Voter&> own_voter(Action action) {
    return office_.with_voter(party_.key, number_, action);
  }

  std::uint64_t news_key() const { return Digest().add(party_.key).add(number_).add("verdict").value(); }

  /// Across hosts a verdict also travels with the heartbeat's news. There it waits for a frozen rank, ahead of the
  /// news that the others have exited, which that rank would otherwise take for leave to go on alone.
  void adopt(const Verdict& verdict) {
    if (party_.spans_hosts() && !std::exchange(announced_, true)) {
      job_.heartbeat->with([&](health::Monitor& monitor) { monitor.announce(news_key(), pack(verdict)); });
    }
    own_voter([&](Voter& voter) { voter.hear({Motion::Type::decide, 0, verdict}); });
  }

  std::optional<Verdict> verdict() {
    auto known =
        own_voter([](const Voter& voter) { return voter.decided ? std::optional(voter.verdict) : std::nullopt; });
    if (!known && job_.heartbeat) {
      known = unpack<Verdict>(job_.heartbeat->with([&](const auto& monitor) { return monitor.bulletin(news_key()); }));
    }
    if (known) adopt(*known);
    return known;
  }

  net::Canvass canvass(const Motion& motion) const {
    return job_.canvass(pack(health::Question{health::Question::Topic::motion, party_.key, number_, 0, motion}));
  }

  Fate fate(int rank) const { return job_.loss(party_.members[rank]).fate; }

  /// Called before each sleep. Returns for how long this rank has been here.
  Duration note_wait(const std::vector<int>& missing) {
    link_.check_interrupt();
    const Duration lasted = stopwatch_.read();
    pin_.with(
        [&](auto& entry) { std::tie(entry.wait.missing, entry.wait.lasted) = std::pair(party_.ids(missing), lasted); });
    return lasted;
  }

  /// Whether to go on waiting for the program of a rank whose clerk answers.
  bool is_expected(int rank) {
    const Duration limit = suspects_.contains(rank) ? std::min(timeout_, job_.longest_silence()) : timeout_;
    return stopwatch_.read() < limit && !link_.gone(rank);
  }

  /// Returns with the verdict, or once `leader` is of no more use. A `rival`'s ballot may be from an earlier attempt,
  /// so it gets only a short while.
  void follow(int leader, bool rival) {
    net::Canvass pings = canvass({});
    const Duration began = stopwatch_.read();
    // The first pings are soon, for a leader that does not know yet that the group has failed, but not all at once.
    for (Duration next_ping = began + tick + time_per_ping * link_.rank(); !link_.gone(leader);) {
      const std::uint32_t ticket = office_.bell().arm();
      if (verdict()) return;
      const Duration now = note_wait({leader});
      if (rival ? now - began > job_.longest_silence() / 4 : now - 3 * job_.longest_silence() > timeout_) return;
      if (now >= next_ping) {
        pings.ask(party_.members[leader]);
        next_ping = now + std::max<Duration>(std::min(now, job_.host_timeout / 10), time_per_ping * party_.size());
      }
      for (const auto& answer : pings.advance({})) {
        const Voter theirs = unpack<Voter>(answer.bytes).value_or(Voter());
        if (theirs.decided) return adopt(theirs.verdict);
        if (!theirs.unheard.empty() && !rival) give_up(theirs.unheard);
        if (!theirs.note && !is_expected(leader)) return;
      }
      for (const auto& [rank, silence] : pings.silences()) {
        if (silence >= job_.longest_silence()) return static_cast<void>(suspects_.insert(leader));
      }
      office_.bell().sleep(ticket, now < 1s ? 2ms : tick);
    }
  }

  /// Returns the ballot that outbid this rank's, if one did.
  health::Ballot propose() {
    Proposer proposer(link_.rank(), party_.size(), own_voter([](const Voter& voter) { return voter.promised; }));
    while (proposer.motion().type != Motion::Type::decide) {
      const std::set<int> dead = poll(proposer);
      if (verdict()) return health::no_ballot;
      const Proposer::Outcome outcome = proposer.close(dead);
      if (outcome == Proposer::Outcome::outbid) return proposer.rival();
      if (outcome == Proposer::Outcome::no_majority) strand(proposer.supporters(), dead);
    }
    adopt(proposer.motion().verdict);
    proclaim(proposer.motion());
    return health::no_ballot;
  }

  /// Puts the motion to all that may hear it. Returns those whose death is confirmed.
  std::set<int> poll(Proposer& proposer) {
    net::Canvass votes = canvass(proposer.motion());
    std::set<int> absent;  // Their clerks have answered, but their programs have yet to come.
    std::set<int> dead;
    for (int rank = 0; rank < party_.size(); ++rank) {
      if (fate(rank) == Fate::present) votes.ask(party_.members[rank]);
    }

    for (Duration next_call{}; !proposer.settled() && !verdict();) {
      for (const auto& answer : votes.advance(stopwatch_.read() < 1s ? 1ms : tick)) {
        const int rank = ranks_.at(answer.rank);
        const auto voter = unpack<Voter>(answer.bytes);
        require_sound(voter.has_value());
        proposer.hear(rank, *voter);
        if (proposer.motion().type == Motion::Type::prepare && !voter->note && is_expected(rank)) {
          absent.insert(rank);
        } else {
          absent.erase(rank);
        }
      }

      // A suspect is waited for in full only if the quorum needs the dead left out, as it may know of a verdict.
      const bool sure = health::is_quorum(party_.size(), proposer.supporters(), {});
      std::vector<int> missing;
      for (const auto& [member, silence] : votes.silences()) {
        const int rank = ranks_.at(member);
        if (silence >= job_.longest_silence()) given_up_.insert(rank);
        const bool hopeless = given_up_.contains(rank) || (sure && suspects_.contains(rank));
        if (fate(rank) != Fate::present) votes.forget(member);
        if (fate(rank) != Fate::present || (hopeless && silence >= last_chance)) {
          absent.erase(rank);
        } else if (!absent.contains(rank)) {
          missing.push_back(rank);
        }
      }
      missing.insert(missing.end(), absent.begin(), absent.end());
      if (missing.empty()) break;

      const Duration now = note_wait(missing);
      if (now >= host::time_to_warn(timeout_) && !absent.empty() && !std::exchange(warned_, true)) {
        const std::string who = party_.introduce(std::vector(absent.begin(), absent.end()));
        host::warn(
            party_.headline("shrink", fmt::format("warning: still waiting after {:.1f} s for {}", seconds(now), who)));
      }
      if (now < next_call) continue;
      for (const int rank : absent) votes.ask(party_.members[rank]);
      next_call = now + std::clamp<Duration>(now / 8, 1ms, 250ms);
    }

    for (int rank = 0; rank < party_.size(); ++rank) {
      if (const Fate its = fate(rank); its == Fate::died || its == Fate::left) dead.insert(rank);
    }
    return dead;
  }

  /// Tells the ranks on this host. A frozen one finds the verdict waiting at its clerk's.
  void proclaim(const Motion& decision) {
    net::Canvass news = canvass(decision);
    for (const int rank : link_.locals()) news.ask(party_.members[rank]);
    while (!news.silences().empty()) {
      news.advance(1ms);
      for (const auto& [member, silence] : news.silences()) {
        const int rank = ranks_.at(member);
        const bool goes_on = std::ranges::binary_search(decision.verdict.ranks, rank);
        if (fate(rank) != Fate::present || silence > (goes_on ? last_chance : 0ms)) news.forget(member);
      }
    }
  }

  [[noreturn]] void strand(const std::set<int>& supporters, const std::set<int>& dead) {
    std::vector<int> silent;
    for (int rank = 0; rank < party_.size(); ++rank) {
      if (!supporters.contains(rank) && !dead.contains(rank)) silent.push_back(rank);
    }
    give_up(silent);
  }

  [[noreturn]] void give_up(const std::vector<int>& unheard) {
    require_sound(std::ranges::all_of(unheard, [this](int rank) { return rank >= 0 && rank < party_.size(); }));
    own_voter([&](Voter& voter) { voter.unheard = unheard; });
    const std::string text = fmt::format(
        "no majority without an answer from {}; that side may go on, so this one must not", party_.introduce(unheard));
    throw Unresponsive(party_.headline("shrink", text), unheard);
  }

  context::Office& office_;
  host::Link& link_;
  const host::Party& party_;
  const host::Job& job_;
  std::int64_t number_;
  Duration timeout_;
  host::Board::Pin<host::Board::WaitEntry> pin_;
  Stopwatch stopwatch_;
  std::map<int, int> ranks_;  // By rank in the job.
  std::set<int> suspects_;
  std::set<int> given_up_;  // Silent for the whole of the time allowed.
  bool announced_ = false;
  bool warned_ = false;
};

}  // namespace

Verdict reach_verdict(context::Office& office, host::Link& link, std::int64_t number, std::int64_t note,
                      Duration timeout) {
  Verdict verdict = Council(office, link, number, timeout).run(note);
  const auto is_member = [&](int rank) { return rank >= 0 && rank < link.size(); };
  require_sound(verdict.ranks.size() == verdict.notes.size() && std::ranges::all_of(verdict.ranks, is_member));
  return verdict;
}

}  // namespace colligo::group
