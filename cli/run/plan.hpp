// Decides which ranks run on which host, from the options of `colligo run` and the scheduler's allocation.
#pragma once

#include <optional>
#include <string>

#include "run/job.hpp"

namespace colligo::cli {

inline constexpr int max_host_ranks = 1024;
inline constexpr int max_ranks = 32'768;

struct PlanOptions {
  std::optional<int> ranks{};
  std::optional<int> ranks_per_host{};
  std::optional<std::string> hosts{};
  std::optional<std::string> hostfile{};
  std::optional<std::string> via{};
  std::optional<int> nodes{};
  std::optional<int> node{};
  std::optional<std::string> master{};
  std::optional<std::string> cpu_bind{};
  bool use_allocation = false;  ///< Spreads `ranks` over the scheduler's allocation, if there is one, as mpiexec does.
};

/// Fills in where the job's ranks run. Throws InvalidArgument for options that are wrong or do not fit together.
void plan(const PlanOptions& options, Job& job);

/// What `--dry-run` prints.
std::string describe(const Job& job);

}  // namespace colligo::cli
