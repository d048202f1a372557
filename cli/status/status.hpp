// `colligo status`: this user's running jobs, and where each rank of one is.
#pragma once

#include <string>

namespace colligo::cli {

struct StatusOptions {
  std::string job;  ///< A prefix of a job's name, or the pid of one of its ranks on this host. Empty to list all jobs.
  bool watch = false;
  bool json = false;
};

/// Returns the exit status. Throws InvalidArgument unless `job` is empty or names exactly one.
int status(const StatusOptions& options);

}  // namespace colligo::cli
