// Starts a job's ranks and supervises them until they end.
#pragma once

#include <colligo/common.hpp>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "run/cores.hpp"

namespace colligo::cli {

using Environment = std::map<std::string, std::string>;

/// How the launcher's agent gets onto a host.
enum class Via : std::uint8_t { fork, ssh, pbsdsh, srun, user };

enum class OnFailure : std::uint8_t { stop, go_on, restart };

struct Host {
  std::string name;
  int ranks = 0;
  Via via = Via::fork;
  int pbs_index = 0;  ///< The index of the host's first line in PBS_NODEFILE.
};

/// With --nnodes, the user starts one `colligo run` on each host. Each is called a copy, and this is its place among
/// them. Copy 0 is the job's launcher, and the others act as its agents.
struct NodeRank {
  int node = 0;
  int nodes = 1;
  std::string master;  ///< The host of copy 0,
  int port = 0;        ///< and where that copy listens.
};

/// What some of a job's ranks run: those from `first_rank` up to the next program's.
struct Program {
  std::vector<std::string> command{};  ///< The program, looked up in PATH, and its arguments.
  int first_rank = 0;
  Environment environment{};  ///< On top of the job's.

  static auto fields(auto& self) { return std::tie(self.command, self.first_rank, self.environment); }
};

struct Job {
  int ranks = 1;                             ///< On this host, unless `hosts` says otherwise.
  std::vector<Program> programs{};           ///< In the order of their ranks. Only `colligo mpiexec` gives several.
  Environment environment{};                 ///< On top of this process's and the launcher's own variables.
  bool bind = true;                          ///< Gives each rank cores of its own, if there are enough.
  std::vector<Cpus> cpus{};                  ///< The user's choice for each local rank, if any.
  bool tag = false;                          ///< Starts each line of output with "[RANK] ".
  Duration grace = std::chrono::seconds(3);  ///< How long the others may run on after a rank fails.
  std::vector<Host> hosts{};                 ///< Empty if this host is the only one. Copy 0 lists the copies.
  std::optional<NodeRank> copy{};
  OnFailure on_failure = OnFailure::stop;
  int max_restarts = 0;  ///< Of each rank.
};

/// Returns 0, or the status of the rank that failed first as a shell would give it. Takes over this process's
/// signals, so call it with no other thread running, and exit afterwards.
int run_job(const Job& job);

}  // namespace colligo::cli
