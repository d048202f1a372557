// From where everyone is to who is at fault.
#pragma once

#include <map>
#include <set>

#include "fault/rank_snapshot.hpp"

namespace colligo::fault {

/// What asking around has shown.
struct Survey {
  std::map<Id, RankSnapshot> seen{};
  std::set<Id> silent{};
  std::set<Id> gone{};
};

struct Diagnosis {
  /// `who` waits in `where`, which `next` holds up.
  struct Step {
    Id who;
    Wait where;
    Id next;
  };

  std::set<Id> holders{};     ///< Those that the call needs and lacks.
  std::set<Id> causes{};      ///< Where following their own waits ends; or else, those in `cycle`.
  std::vector<Step> chain{};  ///< The way to one of the causes, if it leads through other waits.
  std::vector<Step> cycle{};
  std::string root_cause{};  ///< The error that has kept one of them away.
  std::set<Id> unasked{};    ///< Those that the survey must take in before any of this is final.
};

/// Why `self` waits in `own`. `members` are those of a collective that may be late without being in `own.missing`.
Diagnosis diagnose(Id self, const Wait& own, const std::vector<Id>& members, const Survey& survey);

}  // namespace colligo::fault
