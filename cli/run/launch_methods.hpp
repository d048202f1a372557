// The commands that put an agent on each host. None holds a secret, or any of the user's arguments.
#pragma once

#include <string>
#include <vector>

#include "run/job.hpp"

namespace colligo::cli {

const char* name(Via via);
/// Parses a launch method's name. Throws InvalidArgument if it is unknown.
Via via_named(const std::string& word);

/// Joins `words`, quoted so that a shell reads the same words back.
std::string shell_text(const std::vector<std::string>& words);

struct LaunchCommand {
  Via via;
  std::vector<int> nodes;
  std::vector<std::string> command;
};

std::vector<LaunchCommand> launch_commands_for(const Job& job, const std::string& invitation);

/// The bootstrap store's token under pbsdsh, which forwards neither standard input nor variables. It is derived from
/// PBS_JOBCOOKIE, the secret that PBS gives to all of a job's tasks.
std::string pbs_pass(const std::string& invitation);

}  // namespace colligo::cli
