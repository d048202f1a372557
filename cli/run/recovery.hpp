// What the launcher does about failures in a job that goes on after them.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "run/job.hpp"
#include "run/ranks.hpp"
#include "util/deadline.hpp"

namespace colligo::cli {

class Recovery {
 public:
  Recovery(const Job& job, Ranks& ranks);

  /// Records `exits`, and starts replacements where the policy allows. Returns messages for the user.
  std::vector<std::string> note(const std::vector<RankExit>& exits);

  /// When to call `look` next. `look` kills the remaining ranks once all have been stalled for the grace period.
  const Deadline& next_look() const { return next_look_; }
  void look();

  /// The job's exit status, once all ranks have exited.
  int status() const;

 private:
  std::string remedy(const RankExit& rank_exit);

  const Job& job_;
  Ranks& ranks_;
  // Some rank has exited and will not be replaced, so the job can never have all its ranks again.
  bool broken_ = false;
  std::map<int, int> restarts_;
  std::vector<RankExit> failures_;
  std::optional<std::size_t> first_late_;  // The size of `failures_` when a rank first exited with status 0.
  bool survived_ = false;                  // A rank saw a call fail because of a peer, and still exited with 0.
  Deadline next_look_{Duration::max()};
  std::int64_t stalled_looks_ = 0;
};

}  // namespace colligo::cli
