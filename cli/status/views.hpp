// What `colligo status` prints.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "fault/status.hpp"

namespace colligo::cli {

struct ObservedJob {
  fault::JobSummary summary;
  std::string command{};     ///< The command line of the job's first rank on this host.
  fault::JobStatus ranks{};  ///< Each rank's status. Empty unless the ranks were queried.
  std::map<fault::Id, int> rank_by_id{};

  /// The ranks of this job that `wait` is waiting for, ascending.
  std::vector<int> awaited(const fault::Wait& wait) const {
    std::vector<int> found;
    for (const fault::Id id : wait.missing) {
      if (const auto rank = rank_by_id.find(id); rank != rank_by_id.end()) found.push_back(rank->second);
    }
    std::ranges::sort(found);
    return found;
  }
};

std::string status_text(const std::vector<ObservedJob>& jobs);
std::string status_json(const std::vector<ObservedJob>& jobs);

}  // namespace colligo::cli
