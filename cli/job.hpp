// Starts a job's ranks on this host and sees them to their end.
#pragma once

#include <colligo/common.hpp>
#include <map>
#include <string>
#include <vector>

namespace colligo::cli {

struct Job {
  int ranks = 1;
  std::vector<std::string> command{};                ///< The program, looked up in PATH, and its arguments.
  std::map<std::string, std::string> environment{};  ///< On top of this process's and the launcher's own variables.
  bool bind = true;                                  ///< Gives each rank cores of its own, if there are enough.
  bool tag = false;                                  ///< Starts each line of output with "[RANK] ".
  Duration grace = std::chrono::seconds(3);          ///< How long the others may run on after a rank fails.
};

/// Returns 0, or the status of the rank that failed first as a shell would give it. Takes over this process's
/// signals, so call it with no other thread running, and exit afterwards.
int run_job(const Job& job);

}  // namespace colligo::cli
