// Runs the Paxos state machines of paxos.hpp over the ranks' RPC servers. Safety depends on those state machines alone.
// This file decides only which rank proposes, and how long it waits for each of the others.
#include "fault/agree.hpp"

#include <fmt/core.h>

#include <colligo/error.hpp>

#include "fault/hang_detector.hpp"
#include "fault/heartbeat.hpp"
#include "util/digest.hpp"
#include "util/log.hpp"
#include "util/serialize.hpp"

namespace colligo::fault {
namespace {

using namespace std::chrono_literals;
using transport::PeerState;

/// How long to wait for an answer from a rank that the group's failure blames as frozen.
constexpr Duration time_for_frozen_rank = 200ms;
/// The same for any other rank that is probably lost. It may only have lost a connection, so this leaves time for a
/// second attempt to connect and for a TLS handshake.
constexpr Duration time_for_suspect = 600ms;
constexpr Duration time_per_ping = 1ms;

class AgreementRound {
 public:
  AgreementRound(ControlService& control_service, CommState& comm_state, std::int64_t number, Duration timeout)
      : control_service_(control_service),
        comm_state_(comm_state),
        rank_map_(comm_state.rank_map()),
        job_(*rank_map_.job),
        number_(number),
        timeout_(timeout),
        registration_(*job_.registry, {{rank_map_.context_id, rank_map_.name, Wait::shrink, "shrink", {}}}) {
    for (int rank = 0; rank < rank_map_.size(); ++rank) ranks_[rank_map_.members[rank]] = rank;
  }

  Decision run(std::int64_t note) {
    own_acceptor([&](Acceptor& acceptor) {
      acceptor.note = note;
      acceptor.unheard.clear();
    });
    if (const auto failure = comm_state_.failure();
        failure && failure->fault != Fault::mismatch && failure->fault != Fault::aborted) {
      suspects_.insert(failure->culprits.begin(), failure->culprits.end());
      if (failure->fault == Fault::timeout) responsive_ = suspects_;  // They are late, not silent.
      if (failure->fault == Fault::unresponsive) suspect_timeout_ = time_for_frozen_rank;
    }
    try {
      // The lowest rank that takes part proposes, until another outbids it.
      for (int leader = 0; !decision(); leader = std::min(leader + 1, comm_state_.rank())) {
        if (leader != comm_state_.rank()) {
          if (!suspects_.contains(leader)) follow(leader, false);
        } else if (const Ballot higher = propose(); higher != no_ballot) {
          follow(static_cast<int>(higher % rank_map_.size()), true);
        }
      }
    } catch (...) {
      own_acceptor([](Acceptor& acceptor) { acceptor.note.reset(); });
      throw;
    }
    return *decision();
  }

 private:
  template <class Action>
  std::invoke_result_t<Action, Acceptor&> own_acceptor(Action action) {
    return control_service_.with_acceptor(rank_map_.context_id, number_, action);
  }

  std::uint64_t decision_key() const { return Digest().add(rank_map_.context_id).add(number_).add("decision").value(); }

  /// Records `decision` in this rank's acceptor. Across hosts, also sends it over the heartbeat connections. They are
  /// ordered, so a stopped rank that resumes reads the decision before it sees its peers exit. Otherwise it would think
  /// that it is the only survivor and continue alone.
  void adopt(const Decision& decision) {
    if (rank_map_.spans_hosts() && !std::exchange(announced_, true)) {
      job_.heartbeat->with([&](FailureDetector& detector) { detector.announce(decision_key(), pack(decision)); });
    }
    own_acceptor([&](Acceptor& acceptor) { acceptor.hear({PaxosMessage::Type::decide, 0, decision}); });
  }

  std::optional<Decision> decision() {
    auto known = own_acceptor(
        [](const Acceptor& acceptor) { return acceptor.decided ? std::optional(acceptor.decision) : std::nullopt; });
    if (!known && job_.heartbeat) {
      known = unpack<Decision>(
          job_.heartbeat->with([&](const auto& detector) { return detector.bulletin(decision_key()); }));
    }
    if (known) adopt(*known);
    return known;
  }

  PeerQuery fanout(const PaxosMessage& paxos_message) const {
    return {job_, pack(RpcRequest{RpcRequest::Topic::paxos_message, rank_map_.context_id, number_, 0, paxos_message})};
  }

  PeerState peer_state(int rank) const { return job_.loss(rank_map_.members[rank]).peer_state; }

  /// Call before each sleep. Checks for an interrupt, publishes `missing` in the status registry, and returns the time
  /// spent in this agreement.
  Duration note_wait(const std::vector<int>& missing) {
    comm_state_.check_interrupt();
    const Duration lasted = stopwatch_.read();
    registration_.with([&](auto& entry) {
      std::tie(entry.wait.missing, entry.wait.lasted) = std::pair(rank_map_.ids(missing), lasted);
    });
    return lasted;
  }

  /// Whether to keep waiting for `rank` to call `agree`, given that its RPC server answers.
  bool is_expected(int rank) {
    const Duration limit = suspects_.contains(rank) ? std::min(timeout_, job_.longest_silence()) : timeout_;
    return stopwatch_.read() < limit && !comm_state_.gone(rank);
  }

  /// Waits for `leader` to reach a decision, and pings it meanwhile. Returns once there is a decision, or once `leader`
  /// is gone, silent or too late. `outbid` means that `leader` has outbid this rank. Its ballot may be left over from
  /// an earlier attempt, so the wait is then short.
  void follow(int leader, bool outbid) {
    PeerQuery pings = fanout({});
    const Duration began = stopwatch_.read();
    // Ping early, because the leader may not know yet that the group has failed. Stagger the pings by rank.
    for (Duration next_ping = began + tick + time_per_ping * comm_state_.rank(); !comm_state_.gone(leader);) {
      const std::uint32_t ticket = control_service_.wakeup().arm();
      if (decision()) return;
      const Duration now = note_wait({leader});
      if (outbid ? now - began > job_.longest_silence() / 4 : now - 3 * job_.longest_silence() > timeout_) return;
      if (now >= next_ping) {
        pings.ask(rank_map_.members[leader]);
        next_ping = now + std::max<Duration>(std::min(now, job_.host_timeout / 10), time_per_ping * rank_map_.size());
      }
      for (const auto& answer : pings.advance({})) {
        const Acceptor theirs = unpack<Acceptor>(answer.bytes).value_or(Acceptor());
        if (theirs.decided) return adopt(theirs.decision);
        if (!theirs.unheard.empty() && !outbid) give_up(theirs.unheard);
        if (!theirs.note && !is_expected(leader)) return;
      }
      for (const auto& [rank, silence] : pings.silences()) {
        if (silence >= job_.longest_silence()) return static_cast<void>(suspects_.insert(leader));
      }
      control_service_.wakeup().sleep(ticket, now < 1s ? 2ms : tick);
    }
  }

  /// Runs Paxos as the proposer. Returns the ballot that outbid this rank's, or `no_ballot` once there is a decision.
  Ballot propose() {
    Proposer proposer(comm_state_.rank(), rank_map_.size(),
                      own_acceptor([](const Acceptor& acceptor) { return acceptor.promised; }));
    while (proposer.paxos_message().type != PaxosMessage::Type::decide) {
      const std::set<int> dead = poll(proposer);
      if (decision()) return no_ballot;
      const Proposer::Outcome outcome = proposer.close(dead);
      if (outcome == Proposer::Outcome::outbid) return proposer.preempted_by();
      if (outcome == Proposer::Outcome::no_majority) fail_without_majority(proposer.supporters(), dead);
    }
    adopt(proposer.paxos_message().decision);
    send_decision(proposer.paxos_message());
    return no_ballot;
  }

  /// Sends the proposer's current message to all members not known to be lost, and passes their answers to `proposer`.
  /// Returns the ranks that are confirmed to have died or left.
  std::set<int> poll(Proposer& proposer) {
    PeerQuery votes = fanout(proposer.paxos_message());
    const bool preparing = proposer.paxos_message().type == PaxosMessage::Type::prepare;
    std::set<int> absent;  // Ranks whose RPC servers answer, but which have not called `agree` yet.
    std::set<int> dead;
    for (int rank = 0; rank < rank_map_.size(); ++rank) {
      if (peer_state(rank) == PeerState::present) votes.ask(rank_map_.members[rank]);
    }

    for (Duration next_request{}; !proposer.settled() && !decision();) {
      for (const auto& answer : votes.advance(stopwatch_.read() < 1s ? 1ms : tick)) {
        const int rank = ranks_.at(answer.rank);
        const auto acceptor = unpack<Acceptor>(answer.bytes);
        check_wire(acceptor.has_value());
        proposer.hear(rank, *acceptor);
        responsive_.insert(rank);
        given_up_.erase(rank);
        if (preparing && !acceptor->note && is_expected(rank)) {
          absent.insert(rank);
        } else {
          absent.erase(rank);
        }
      }

      // Stop waiting for a suspect early only if the supporters are a quorum of the whole group, with no dead rank
      // discounted. Otherwise the suspect may know of an earlier decision, so it gets the full time to answer.
      // With that quorum, a silent suspect gets `suspect_timeout_` in the prepare phase, which chooses the new members,
      // and no time in the accept phase.
      const bool has_quorum = is_quorum(rank_map_.size(), proposer.supporters(), {});
      const Duration time_to_answer = has_quorum && !preparing ? 0ms : suspect_timeout_;
      std::vector<int> missing;
      for (const auto& [member, silence] : votes.silences()) {
        const int rank = ranks_.at(member);
        if (silence >= job_.longest_silence()) given_up_.insert(rank);
        const bool silent_suspect = suspects_.contains(rank) && !responsive_.contains(rank);
        const bool presumed_lost = given_up_.contains(rank) || (has_quorum && silent_suspect);
        if (peer_state(rank) != PeerState::present) votes.forget(member);
        if (peer_state(rank) != PeerState::present || (presumed_lost && silence >= time_to_answer)) {
          absent.erase(rank);
        } else if (!absent.contains(rank)) {
          missing.push_back(rank);
        }
      }
      missing.insert(missing.end(), absent.begin(), absent.end());
      if (missing.empty()) break;

      const Duration now = note_wait(missing);
      if (now >= time_to_warn(timeout_) && !absent.empty() && !std::exchange(warned_, true)) {
        const std::string who = rank_map_.introduce(std::vector(absent.begin(), absent.end()));
        log_warning(rank_map_.headline("shrink",
                                       fmt::format("warning: still waiting after {:.1f} s for {}", seconds(now), who)));
      }
      if (now < next_request) continue;
      for (const int rank : absent) votes.ask(rank_map_.members[rank]);
      next_request = now + std::clamp<Duration>(now / 8, 1ms, 250ms);
    }

    for (int rank = 0; rank < rank_map_.size(); ++rank) {
      if (const PeerState its = peer_state(rank); its == PeerState::died || its == PeerState::left) dead.insert(rank);
    }
    return dead;
  }

  /// Sends the decision to the ranks on this host. A stopped rank finds it queued at its RPC server when it resumes.
  void send_decision(const PaxosMessage& decide) {
    PeerQuery requests = fanout(decide);
    for (const int rank : comm_state_.locals()) requests.ask(rank_map_.members[rank]);
    while (!requests.silences().empty()) {
      requests.advance(1ms);
      for (const auto& [member, silence] : requests.silences()) {
        const int rank = ranks_.at(member);
        const bool survives = decide.decision.contains(rank);
        if (peer_state(rank) != PeerState::present || silence > (survives ? suspect_timeout_ : 0ms))
          requests.forget(member);
      }
    }
  }

  [[noreturn]] void fail_without_majority(const std::set<int>& supporters, const std::set<int>& dead) {
    std::vector<int> silent;
    for (int rank = 0; rank < rank_map_.size(); ++rank) {
      if (!supporters.contains(rank) && !dead.contains(rank)) silent.push_back(rank);
    }
    give_up(silent);
  }

  [[noreturn]] void give_up(const std::vector<int>& unheard) {
    check_wire(std::ranges::all_of(unheard, [this](int rank) { return rank >= 0 && rank < rank_map_.size(); }));
    own_acceptor([&](Acceptor& acceptor) { acceptor.unheard = unheard; });
    const std::string text =
        fmt::format("no majority without an answer from {}; that side may go on, so this one must not",
                    rank_map_.introduce(unheard));
    throw Unresponsive(rank_map_.headline("shrink", text), unheard);
  }

  ControlService& control_service_;
  CommState& comm_state_;
  const RankMap& rank_map_;
  const PeerTable& job_;
  std::int64_t number_;
  Duration timeout_;
  StatusRegistry::Registration<StatusRegistry::WaitEntry> registration_;
  Stopwatch stopwatch_;
  std::map<int, int> ranks_;  // Maps job ranks to group ranks.
  std::set<int> suspects_;
  Duration suspect_timeout_ = time_for_suspect;
  // Ranks that have answered in this agreement, or were blamed only for being late. Even if they are suspects, they get
  // `longest_silence()` to answer, and not `suspect_timeout_`.
  std::set<int> responsive_;
  std::set<int> given_up_;  // Ranks that have not answered for `longest_silence()`.
  bool announced_ = false;
  bool warned_ = false;
};

}  // namespace

Decision agree(ControlService& control_service, CommState& comm_state, std::int64_t number, std::int64_t note,
               Duration timeout) {
  Decision decision = AgreementRound(control_service, comm_state, number, timeout).run(note);
  check_wire(decision.fits(comm_state.size()));
  return decision;
}

}  // namespace colligo::fault
