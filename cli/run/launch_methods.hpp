// The commands that put an agent on each host. None holds a secret, or any of the user's arguments.
#pragma once

#include <string>
#include <vector>

#include "run/job.hpp"

namespace colligo::cli {

const char* name(Via via);
/// Throws InvalidArgument if there is no such way.
Via via_named(const std::string& word);

/// `words`, as a shell would read them back.
std::string shell_text(const std::vector<std::string>& words);

struct LaunchCommand {
  Via via;
  std::vector<int> nodes;
  std::vector<std::string> command;
};

std::vector<LaunchCommand> launch_commands_for(const Job& job, const std::string& invitation);

/// The bootstrap store's token under pbsdsh, which passes on neither input nor variables. It follows from the secret
/// that PBS gives to all of a job's tasks.
std::string pbs_pass(const std::string& invitation);

}  // namespace colligo::cli
