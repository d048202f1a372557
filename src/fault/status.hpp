// The client side of `colligo status`: queries this user's jobs from outside them.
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
  bool met = true;                ///< False for a single process that is still in `init`; `name` is then its own.
  std::vector<LocalRank> locals;  ///< Its ranks on this host that have answered, ascending.

  static auto fields(auto& self) { return std::tie(self.name, self.size, self.met, self.locals); }
};

struct RankStatus {
  enum class State : std::uint8_t { running, silent, cut_off, died, left };

  std::string host;
  int pid = 0;
  Id id = 0;  ///< Identifies the process in `Wait::missing`.
  State state = State::silent;
  RankSnapshot snapshot{};  ///< If it is running. Holds the groups and waits of all of the process's jobs.
  bool straggler = false;   ///< It is the root cause of another rank's wait, or on a cycle of waits.

  static auto fields(auto& self) {
    return std::tie(self.host, self.pid, self.id, self.state, self.snapshot, self.straggler);
  }
};

/// By rank.
using JobStatus = std::vector<RankStatus>;

/// Lists the jobs that have a responsive rank on this host. Omits a job whose processes all belong to a larger one, as
/// with torch's subgroups.
std::vector<JobSummary> running_jobs();

/// Collects the status of every rank, through one rank on this host. Returns nothing if no local rank answers, or the
/// job has not finished `init`.
std::optional<JobStatus> job_status(const JobSummary& job);

}  // namespace colligo::fault
