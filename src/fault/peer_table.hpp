#pragma once

#include <map>
#include <memory>

#include "control/rpc_fanout.hpp"
#include "fault/failure_detector.hpp"
#include "fault/local_liveness.hpp"
#include "fault/rank_snapshot.hpp"

namespace colligo::shm {
class FdExchange;
}

namespace colligo::fault {

class Heartbeat;
class StatusRegistry;

/// The socket name of the RPC server of the process whose `FdExchange` is called `fd_exchange`. It includes the user
/// id, so that `colligo status` need not try other users' sockets.
std::string rpc_server_name(const std::string& fd_exchange);

/// The processes of one *job*, which are those that took part in one `init`, and the means to query their state.
/// Immutable once it is shared.
struct PeerTable {
  int rank = 0;
  std::vector<PeerInfo> peer_infos;
  std::vector<Id> ids;
  std::map<Id, int> ranks;                          ///< By id.
  std::vector<std::vector<std::string>> addresses;  ///< Of each rank's host. Empty for a job on one host.
  Duration host_timeout{};
  std::string secret;
  std::shared_ptr<shm::FdExchange> fd_exchange;
  std::shared_ptr<StatusRegistry> registry;
  std::shared_ptr<control::ConnectionManager> connections;  ///< Null for a job on one host, as are the next two.
  std::shared_ptr<control::RpcPool> rpc_pool;
  std::shared_ptr<Heartbeat> heartbeat;
  std::shared_ptr<const LocalLiveness> liveness;

  int size() const { return static_cast<int>(peer_infos.size()); }
  /// The job's name. It is unique, and not a secret.
  const std::string& name() const { return peer_infos.front().fd_exchange; }

  bool is_local(int other) const { return peer_infos[other].host_number == peer_infos[rank].host_number; }
  Loss loss(int other) const;
  /// The root cause that `other` last published, unless it has been retracted.
  std::optional<RootCause> root_cause(int other) const;

  /// How long a rank may leave an RPC unanswered before it counts as frozen. Together with the delay before the first
  /// request, this adds up to `host_timeout`.
  Duration longest_silence() const { return host_timeout * 7 / 10; }

  /// Creates a client that sends `request` to ranks of this job. It must not outlive this table.
  control::RpcFanout fanout(std::string request) const;
};

}  // namespace colligo::fault
