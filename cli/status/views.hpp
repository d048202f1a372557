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
  std::string command{};     ///< Of its first rank on this host.
  fault::JobStatus ranks{};  ///< Empty unless they were asked.
  std::map<fault::Id, int> rank_by_id{};

  /// The ranks in this job that `wait` is for, ascending.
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
