#include "fault/paxos.hpp"

#include <algorithm>

namespace colligo::health {

using enum Motion::Type;

void Voter::hear(const Motion& motion) {
  if (decided || motion.type == ping || (motion.type != decide && motion.ballot < promised)) return;
  promised = motion.ballot;
  if (motion.type == prepare) return;
  accepted = motion.ballot;
  verdict = motion.verdict;
  decided = motion.type == decide;
}

Voter Voter::answer_to(const Motion& motion) const {
  const bool wanted = motion.type == prepare || (decided && motion.type != decide);
  return {note, unheard, promised, accepted, wanted ? verdict : Verdict(), decided};
}

bool is_quorum(int size, const std::set<int>& voters, const std::set<int>& dead) {
  int lead = 0;
  std::optional<bool> has_lowest;
  for (int rank = 0; rank < size; ++rank) {
    const bool voted = voters.contains(rank);
    if (!voted && dead.contains(rank)) continue;
    lead += voted ? 1 : -1;
    if (!has_lowest) has_lowest = voted;
  }
  return lead > 0 || (lead == 0 && has_lowest.value_or(false));
}

Proposer::Proposer(int rank, int size, Ballot rival)
    : size_(size), motion_{prepare, (rival == no_ballot ? 0 : rival / size + 1) * size + rank} {}

void Proposer::hear(int rank, const Voter& answer) {
  if (answer.decided) {
    decided_ = answer.verdict;
  } else if (answer.promised > motion_.ballot) {
    rival_ = std::max(rival_, answer.promised);
  } else {
    supporters_.insert(rank);
    if (answer.note) notes_[rank] = *answer.note;
    if (motion_.type == prepare && answer.accepted > best_.accepted) best_ = answer;
  }
}

Proposer::Outcome Proposer::close(const std::set<int>& dead) {
  if (decided_) {
    motion_ = {decide, motion_.ballot, *decided_};
    return Outcome::carried;
  }
  if (rival_ != no_ballot) return Outcome::outbid;
  if (!is_quorum(size_, supporters_, dead)) return Outcome::no_majority;

  if (motion_.type == prepare) motion_.verdict = best_.verdict;
  if (motion_.type == prepare && best_.accepted == no_ballot) {
    for (const auto& [rank, note] : notes_) {
      if (dead.contains(rank)) continue;
      motion_.verdict.ranks.push_back(rank);
      motion_.verdict.notes.push_back(note);
    }
  }
  // Votes from before a rank fell silent may have come from its side of a partition, where the voter's death would
  // be confirmed and its vote forgotten. So they are taken again.
  std::set<int> silent;
  for (int rank = 0; rank < size_; ++rank) {
    if (!supporters_.contains(rank) && !dead.contains(rank)) silent.insert(rank);
  }
  motion_.type = motion_.type == accept && std::ranges::includes(silent_, silent) ? decide : accept;
  silent_ = std::move(silent);
  supporters_.clear();
  notes_.clear();
  best_ = {};
  return Outcome::carried;
}

}  // namespace colligo::health
