#include "fault/paxos.hpp"

#include <algorithm>

namespace colligo::fault {

using enum PaxosMessage::Type;

void Decision::add(int rank, std::int64_t note) {
  if (runs.empty() || runs.back().first + runs.back().count != rank || runs.back().note != note)
    runs.push_back({rank, 0, note});
  ++runs.back().count;
}

bool Decision::fits(int size) const {
  for (int next = 0; const Run& run : runs) {
    if (run.first < next || run.count < 1 || run.count > size - run.first) return false;
    next = run.first + run.count;
  }
  return true;
}

bool Decision::contains(int rank) const {
  return std::ranges::any_of(
      runs, [rank](const Run& run) { return rank >= run.first && std::int64_t{rank} - run.first < run.count; });
}

std::vector<int> Decision::ranks() const {
  std::vector<int> all;
  for (const Run& run : runs) {
    for (int i = 0; i < run.count; ++i) all.push_back(run.first + i);
  }
  return all;
}

std::vector<std::int64_t> Decision::notes() const {
  std::vector<std::int64_t> all;
  for (const Run& run : runs) all.insert(all.end(), run.count, run.note);
  return all;
}

void Acceptor::hear(const PaxosMessage& paxos_message) {
  if (decided || paxos_message.type == ping || (paxos_message.type != decide && paxos_message.ballot < promised))
    return;
  promised = paxos_message.ballot;
  if (paxos_message.type == prepare) return;
  accepted = paxos_message.ballot;
  decision = paxos_message.decision;
  decided = paxos_message.type == decide;
}

Acceptor Acceptor::answer_to(const PaxosMessage& paxos_message) const {
  const bool wanted = paxos_message.type == prepare || (decided && paxos_message.type != decide);
  return {note, unheard, promised, accepted, wanted ? decision : Decision(), decided};
}

bool is_quorum(int size, const std::set<int>& acceptors, const std::set<int>& dead) {
  int lead = 0;
  std::optional<bool> has_lowest;
  for (int rank = 0; rank < size; ++rank) {
    const bool voted = acceptors.contains(rank);
    if (!voted && dead.contains(rank)) continue;
    lead += voted ? 1 : -1;
    if (!has_lowest) has_lowest = voted;
  }
  return lead > 0 || (lead == 0 && has_lowest.value_or(false));
}

Proposer::Proposer(int rank, int size, Ballot promised)
    : size_(size), paxos_message_{prepare, (promised == no_ballot ? 0 : promised / size + 1) * size + rank} {}

void Proposer::hear(int rank, const Acceptor& answer) {
  if (answer.decided) {
    decided_ = answer.decision;
  } else if (answer.promised > paxos_message_.ballot) {
    preempted_by_ = std::max(preempted_by_, answer.promised);
  } else {
    supporters_.insert(rank);
    if (answer.note) notes_[rank] = *answer.note;
    if (paxos_message_.type == prepare && answer.accepted > best_.accepted) best_ = answer;
  }
}

Proposer::Outcome Proposer::close(const std::set<int>& dead) {
  if (decided_) {
    paxos_message_ = {decide, paxos_message_.ballot, *decided_};
    return Outcome::carried;
  }
  if (preempted_by_ != no_ballot) return Outcome::outbid;
  if (!is_quorum(size_, supporters_, dead)) return Outcome::no_majority;

  if (paxos_message_.type == prepare) paxos_message_.decision = best_.decision;
  if (paxos_message_.type == prepare && best_.accepted == no_ballot) {
    // Supporters that have died since cannot be members. Ask again if the rest are too few, rather than propose a
    // minority that a rank which wakes meanwhile could vote in.
    std::erase_if(supporters_, [&](int rank) { return dead.contains(rank); });
    if (!is_quorum(size_, supporters_, dead)) {
      preempted_by_ = paxos_message_.ballot;
      return Outcome::outbid;
    }
    for (const auto& [rank, note] : notes_) {
      if (!dead.contains(rank)) paxos_message_.decision.add(rank, note);
    }
  }
  // Repeat the accept phase if a rank has fallen silent since the previous phase. That may be a new partition, and
  // votes collected just before it may be from acceptors on its other side. If such an acceptor died, that side would
  // confirm the death and form a quorum that knows nothing of the vote.
  std::set<int> silent;
  for (int rank = 0; rank < size_; ++rank) {
    if (!supporters_.contains(rank) && !dead.contains(rank)) silent.insert(rank);
  }
  paxos_message_.type = paxos_message_.type == accept && std::ranges::includes(silent_, silent) ? decide : accept;
  silent_ = std::move(silent);
  supporters_.clear();
  notes_.clear();
  best_ = {};
  return Outcome::carried;
}

}  // namespace colligo::fault
