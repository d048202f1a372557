// What Slurm and PBS say about the hosts of the job that this process is in.
#pragma once

#include <string>
#include <vector>

#include "bootstrap/hosts.hpp"

namespace colligo::bootstrap {

/// Those in PBS_NODEFILE; none if there is no such file here.
std::vector<ListedHost> pbs_hosts();

/// Those in that variable; none if it is unset.
std::vector<ListedHost> slurm_hosts(const char* variable);

/// Names and addresses under which a Slurm node may be found, as its own name need not be a host's.
std::vector<std::string> slurm_addresses(const std::string& node);

}  // namespace colligo::bootstrap
