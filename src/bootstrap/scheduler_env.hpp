// What Slurm and PBS say about the hosts of the job that this process is in.
#pragma once

#include <string>
#include <vector>

#include "bootstrap/hosts.hpp"

namespace colligo::bootstrap {

/// The hosts in PBS_NODEFILE; none if this host has no such file.
std::vector<ListedHost> pbs_hosts();

/// The hosts in the Slurm node list that `variable` holds; none if it is unset.
std::vector<ListedHost> slurm_hosts(const char* variable);

/// Candidate names and addresses for a Slurm node, whose Slurm name need not be a host name.
std::vector<std::string> slurm_addresses(const std::string& node);

}  // namespace colligo::bootstrap
