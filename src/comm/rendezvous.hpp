// How the processes of a job find each other through a store.
#pragma once

#include <colligo/store.hpp>
#include <functional>
#include <string>
#include <vector>

#include "fault/local_liveness.hpp"

namespace colligo::comm {

/// What a process says about itself.
struct PeerRecord {
  std::string version;
  int rank = 0;
  int size = 0;
  std::string machine;  ///< Equal for processes that can reach each other's descriptor sockets.
  std::string nonce;
  fault::PeerInfo peer_info;
  bool survivor = false;  ///< It is in the job already, and meets those that replace lost ranks.
  int port = 0;           ///< With the addresses, only once the job is known to span hosts.
  std::vector<std::string> addresses{};

  /// This process's.
  static PeerRecord draw(int rank, int size, const std::string& fd_exchange);
};

/// Returns everyone's peer record, by rank. Throws, on all who came, an error that names a missing or duplicate rank,
/// or one with another version or size. A store can host any number of rendezvous, one after another.
std::vector<PeerRecord> meet(Store& store, const PeerRecord& mine, Duration timeout,
                             const std::function<bool()>& interrupted);

/// The peer records of those that wait in the rendezvous that is open, by rank. Some of them may have died since.
std::vector<PeerRecord> waiting(Store& store);

/// Starts that rendezvous afresh, which leaves out those that have died.
void call_again(Store& store);

}  // namespace colligo::comm
