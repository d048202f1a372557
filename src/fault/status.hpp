// What `colligo status` can learn of this user's jobs, from outside them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fault/rank_snapshot.hpp"

namespace colligo::fault {

struct LocalRank {
  int rank = 0;
  int pid = 0;
  std::string rpc_server;

  static auto fields(auto& self) { return std::tie(self.rank, self.pid, self.rpc_server); }
};

struct JobSummary {
  std::string name;  ///< Random hexadecimal digits.
  int size = 0;
  bool met = true;                ///< If not, this is one process that still waits in init, under a name of its own.
  std::vector<LocalRank> locals;  ///< Its ranks on this host that have answered, ascending.

  static auto fields(auto& self) { return std::tie(self.name, self.size, self.met, self.locals); }
};

struct RankStatus {
  enum class State : std::uint8_t { running, silent, cut_off, died, left };

  std::string host;
  int pid = 0;
  Id id = 0;  ///< What waits call it.
  State state = State::silent;
  RankSnapshot snapshot{};  ///< If it is running. Holds the groups and waits of all of the process's jobs.
  bool straggler = false;   ///< It is the first cause of another's wait, or on a cycle of waits.

  static auto fields(auto& self) {
    return std::tie(self.host, self.pid, self.id, self.state, self.snapshot, self.straggler);
  }
};

/// By rank.
using JobStatus = std::vector<RankStatus>;

/// Those with a rank on this host that is not frozen. A job whose processes are all part of a larger one, as are
/// torch's subgroups, is left to that.
std::vector<JobSummary> running_jobs();

/// Asks every rank, through one on this host. Nothing, if none of those answers any more or the job has not met.
std::optional<JobStatus> job_status(const JobSummary& job);

}  // namespace colligo::fault
