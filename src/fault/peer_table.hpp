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

/// The name of the socket of the RPC server who sits behind `fd_exchange`. It tells whose it is, so that none need be
/// tried.
std::string rpc_server_name(const std::string& fd_exchange);

/// The processes that met in one `init`, and the ways to learn how they are. Never changes once it is shared.
struct PeerTable {
  int rank = 0;
  std::vector<PeerInfo> peer_infos;
  std::vector<Id> ids;
  std::map<Id, int> ranks;  ///< By id.
  Duration host_timeout{};
  std::string secret;
  std::shared_ptr<shm::FdExchange> fd_exchange;
  std::shared_ptr<StatusRegistry> registry;
  std::shared_ptr<control::ConnectionManager> connections;  ///< Null for a job on one host, as is `heartbeat`.
  std::shared_ptr<Heartbeat> heartbeat;
  std::shared_ptr<const LocalLiveness> liveness;

  int size() const { return static_cast<int>(peer_infos.size()); }
  /// Public, and different for every job.
  const std::string& name() const { return peer_infos.front().fd_exchange; }

  bool is_local(int other) const { return peer_infos[other].host_number == peer_infos[rank].host_number; }
  Loss loss(int other) const;
  /// What `other` last gave as its root cause, if that still stands.
  std::optional<RootCause> root_cause(int other) const;

  /// For how long a rank may leave a question unanswered. With the wait before the first, that makes `host_timeout`.
  Duration longest_silence() const { return host_timeout * 7 / 10; }

  /// The result must not outlive this.
  control::RpcFanout fanout(std::string question) const;
};

}  // namespace colligo::fault
