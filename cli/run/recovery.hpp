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

  /// Takes in ranks that have ended, and replaces them if it should. Returns what to tell the user.
  std::vector<std::string> note(const std::vector<RankExit>& exits);

  /// When to call `look`, which ends the ranks that are left if none of them can get anywhere.
  const Deadline& next_look() const { return next_look_; }
  void look();

  /// The job's, once all have ended.
  int status() const;

 private:
  std::string remedy(const RankExit& rank_exit);

  const Job& job_;
  Ranks& ranks_;
  bool broken_ = false;  // Some rank has gone for good, so the job can never be whole again.
  std::map<int, int> restarts_;
  std::vector<RankExit> failures_;
  std::optional<std::size_t> first_late_;  // The number of failures when a rank first finished.
  bool survived_ = false;                  // A rank has seen a loss, and finished all the same.
  Deadline next_look_{Duration::max()};
  std::int64_t stalled_looks_ = 0;
};

}  // namespace colligo::cli
