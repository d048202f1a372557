// Finds the processes that cause a hang, from snapshots of what each process is waiting for.
#pragma once

#include <map>
#include <set>

#include "fault/rank_snapshot.hpp"

namespace colligo::fault {

/// The result of requesting snapshots: who answered and with what, who did not answer, and who has died or left.
struct Survey {
  std::map<Id, RankSnapshot> seen{};
  std::set<Id> silent{};
  std::set<Id> gone{};
  std::set<Id> slow{};  ///< They have not answered either, but the network or the load may be to blame.
};

struct Diagnosis {
  std::set<Id> holders{};     ///< The processes that the call is directly waiting for.
  std::set<Id> causes{};      ///< The processes at which the chains of waits end, or else those in `cycle`.
  std::vector<Step> chain{};  ///< The path to one of the causes, if it leads through other waits.
  std::vector<Step> cycle{};
  std::vector<Step> transfer{};  ///< Another call that this one waits for, and that waits only for its data.
  std::string root_cause{};      ///< An earlier error that explains why a process has not entered its call.
  std::set<Id> unasked{};        ///< Processes whose snapshots are needed before this diagnosis is final.
  bool under_way = false;        ///< No process is known to be late or stuck, so none may be blamed. Data is moving.
};

/// Explains why `self` waits in `own`. `members` lists members of the collective that may be late even though they are
/// not in `own.missing`.
Diagnosis diagnose(Id self, const Wait& own, const std::vector<Id>& members, const Survey& survey);

}  // namespace colligo::fault
