// Ranks on several hosts, as the launcher sees them through its agents.
#pragma once

#include "run/connect_agents.hpp"
#include "run/ranks.hpp"

namespace colligo::cli {

class RemoteRanks final : public Ranks {
 public:
  /// Numbers the ranks, host by host, and has them started.
  RemoteRanks(ConnectedAgents connected, IoForwarder& forwarder);

  std::vector<RankExit> collect(pid_t earliest) override;
  void signal(int number) override;
  bool replace(int rank, int count) override;
  bool stalled(bool broken) override;
  void kill_stalled(bool broken) override;
  void echo(const std::string& text) override;
  void dismiss(int status) override;
  void release() override;

 private:
  std::size_t node_of(int rank) const;
  void hear(std::size_t node, std::vector<RankExit>& exits);
  /// Removes a host's ranks from those that run, and returns them.
  std::vector<int> strike(std::size_t node);

  std::shared_ptr<Store> store_;
  std::vector<AgentConnection> agents_;
  std::vector<int> first_ranks_{0};  // Of each host, and then the size.
  std::vector<std::size_t> copies_;  // Hosts whose output stays with them.
  std::set<std::size_t> stalled_;    // Hosts that said so when last asked.
  bool asked_to_stop_ = false;
};

}  // namespace colligo::cli
