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
  void receive(std::size_t node, std::vector<RankExit>& exits);
  /// Removes the ranks of host `node` from `running_`, and returns them.
  std::vector<int> remove_host(std::size_t node);

  std::shared_ptr<Store> store_;
  std::vector<AgentConnection> agents_;
  std::vector<int> first_ranks_{0};  // Each host's first rank, followed by the job's size.
  std::vector<std::size_t> copies_;  // The hosts that run a copy started by the user, and print their own output.
  std::set<std::size_t> stalled_;    // The hosts whose last reply to `check_stalled` was that their ranks are stalled.
  bool asked_to_stop_ = false;
};

}  // namespace colligo::cli
