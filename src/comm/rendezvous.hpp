// How the processes of a job find each other through a store.
#pragma once

#include <colligo/store.hpp>
#include <functional>
#include <string>
#include <vector>

#include "bootstrap/exit_watch.hpp"
#include "comm/list_relay.hpp"
#include "comm/peer_record.hpp"

namespace colligo::comm {

struct RendezvousOptions {
  Duration timeout{};
  std::function<bool()> interrupted{};
  bool fresh = false;  ///< The open round is known to hold no records of an earlier attempt to start the job.
  bootstrap::ExitWatch* exit_watch = nullptr;
  ListRelay* relay = nullptr;  ///< Without one, this process reads the list from the store itself.
};

/// Performs a rendezvous, and returns all peer records, sorted by rank. If a rank is missing or duplicate, or has
/// another version, program, size or group name, every process that arrived throws an error that names it. A store can
/// host any number of rendezvous, one after another, even if the processes of one were killed halfway.
std::vector<PeerRecord> rendezvous(Store& store, const PeerRecord& mine, const RendezvousOptions& options);

/// The records of the processes that are waiting in the open rendezvous, sorted by rank. Some may have died since.
std::vector<PeerRecord> waiting(Store& store);

/// Restarts the open rendezvous. Live processes enter it again, so the records of dead ones are dropped.
void restart_rendezvous(Store& store);

}  // namespace colligo::comm
