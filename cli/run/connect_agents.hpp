// Starts an agent on each host, and waits until all have connected.
#pragma once

#include <array>
#include <colligo/store.hpp>
#include <memory>
#include <vector>

#include "run/guard.hpp"
#include "run/protocol.hpp"

namespace colligo::cli {

/// A host whose agent is ready to start its ranks.
struct AgentConnection {
  std::string name;
  int ranks = 0;
  int master_port = 0;
  ControlConnection connection{};
  std::array<control::Socket, 3> streams{};  ///< The sockets of the standard streams that pass through the launcher.
};

struct ConnectedAgents {
  std::shared_ptr<Store> store;  ///< The store that the ranks will use in init.
  std::vector<AgentConnection> agents;
};

/// Throws, naming the host, if an agent cannot be started or does not connect in time.
ConnectedAgents connect_agents(const Job& job, const Signals& signals);

}  // namespace colligo::cli
