#pragma once

#include <map>
#include <memory>

#include "control/rpc_fanout.hpp"
#include "fault/failure_detector.hpp"
#include "fault/local_liveness.hpp"
#include "fault/rank_snapshot.hpp"

namespace colligo::net {
class Heartbeat;
}

namespace colligo::host {

class Board;
class Door;

/// The name of the socket of the clerk who sits behind `door`. It tells whose it is, so that none need be tried.
std::string clerk_name(const std::string& door);

/// The processes that met in one `init`, and the ways to learn how they are. Never changes once it is shared.
struct Job {
  int rank = 0;
  std::vector<Identity> identities;
  std::vector<health::Id> ids;
  std::map<health::Id, int> ranks;  ///< By id.
  Duration host_timeout{};
  std::string secret;
  std::shared_ptr<Door> door;
  std::shared_ptr<Board> board;
  std::shared_ptr<net::Switchboard> switchboard;  ///< Null for a job on one host, as is `heartbeat`.
  std::shared_ptr<net::Heartbeat> heartbeat;
  std::shared_ptr<const Roster> roster;

  int size() const { return static_cast<int>(identities.size()); }
  /// Public, and different for every job.
  const std::string& name() const { return identities.front().door; }

  bool is_local(int other) const { return identities[other].host_number == identities[rank].host_number; }
  health::Loss loss(int other) const;
  /// What `other` last gave as its excuse, if that still stands.
  std::optional<health::Excuse> excuse(int other) const;

  /// For how long a rank may leave a question unanswered. With the wait before the first, that makes `host_timeout`.
  Duration longest_silence() const { return host_timeout * 7 / 10; }

  /// The result must not outlive this.
  net::Canvass canvass(std::string question) const;
};

}  // namespace colligo::host
