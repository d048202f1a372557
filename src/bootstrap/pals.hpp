// What HPE's PALS says about a job beyond its variables, which give a process its rank but not the job's size.
#pragma once

#include <optional>
#include <string>

namespace colligo::bootstrap {

struct PalsApplication {
  int size = 0;
  int hosts = 0;
  std::string first_host;  ///< The name of rank 0's host.
};

/// Reads the file that PALS_APINFO names, which PALS writes on each host. Slurm and Flux write it too on HPE's systems.
/// Returns nothing if this process cannot see the file, as in a container, or if it has an unknown layout.
std::optional<PalsApplication> pals_application();

}  // namespace colligo::bootstrap
