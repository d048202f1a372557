// The ranks on this host, each with its environment, its cores and its streams.
#pragma once

#include <colligo/store.hpp>
#include <map>
#include <memory>

#include "control/endpoint.hpp"
#include "run/io_forwarder.hpp"
#include "run/ranks.hpp"
#include "run/spawner.hpp"

namespace colligo::cli {

/// This host's place in the job.
struct NodeAssignment {
  int node = 0;
  int nodes = 1;
  int first_rank = 0;
  int size = 1;
  std::shared_ptr<Store> store;
  std::string token;
  std::string run_id;
  std::string master_address;
  int master_port = 0;
};

/// Binds a free port but does not listen: torch can still serve there, and the kernel offers it to nobody else.
Descriptor reserve_port(const control::Endpoint& where);

class LocalRanks final : public Ranks {
 public:
  LocalRanks(const Job& job, const NodeAssignment& assignment, const Spawner& spawner, IoForwarder& forwarder);

  std::vector<RankExit> collect(pid_t earliest) override;
  void signal(int number) override;
  bool replace(int rank, int count) override;
  bool stalled(bool broken) override;
  void kill_stalled(bool broken) override;
  void dismiss(int status) override;

 private:
  struct RankProcess {
    Cpus cpus;
    std::size_t threads = 1;
    pid_t pid = 0;  // The pid of the rank's latest process.
    int restarts = 0;
    bool joined = true;  // False for a replacement until it is seen to have joined the job.
  };

  void start(int first_rank, int count);
  RankProcess& process(int rank) { return processes_.at(rank - assignment_.first_rank); }
  bool has_joined(int rank);
  /// The replacements that have yet to join the job. If `broken`, also the ranks in an `init` that needs every rank.
  std::set<int> waiting(bool broken);

  const Job& job_;
  const NodeAssignment& assignment_;
  const Spawner& spawner_;
  IoForwarder& forwarder_;
  Environment common_;
  std::vector<RankProcess> processes_;
  std::map<pid_t, int> ranks_;
  std::vector<RankExit> unstarted_;
  // False once a replacement has exited with 0 without joining, which shows that this program's ranks need not join.
  bool joins_ = true;
  bool suspended_ = false;  // The user has suspended the job, so stopped ranks do not count as stalled.
};

}  // namespace colligo::cli
