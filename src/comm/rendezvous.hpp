// How the processes of a job find each other through a store.
#pragma once

#include <colligo/store.hpp>
#include <functional>
#include <string>
#include <vector>

#include "bootstrap/exit_watch.hpp"
#include "fault/local_liveness.hpp"

namespace colligo::comm {

/// What each process publishes in the store during a rendezvous.
struct PeerRecord {
  std::string version;
  int rank = 0;
  int size = 0;
  std::string machine;  ///< Equal for processes that can reach each other's descriptor sockets.
  std::string user;     ///< Processes share memory only if this is equal too.
  std::string nonce;
  fault::PeerInfo peer_info;
  bool survivor = false;  ///< The process is already in the job, and has come from `regrow` to admit replacements.
  int port = 0;           ///< Like `addresses`, set only once the job is known to span hosts.
  std::vector<std::string> addresses{};
  std::string group{};    ///< The name that was given to init.
  std::string program{};  ///< As `Placement::program`.
  bool encrypt = true;    ///< COLLIGO_ENCRYPT.

  /// Creates this process's record, with a fresh nonce.
  static PeerRecord of_this_process(int rank, int size, const std::string& fd_exchange);
};

struct RendezvousOptions {
  Duration timeout{};
  std::function<bool()> interrupted{};
  bool fresh = false;  ///< The open round is known to hold no records of an earlier attempt to start the job.
  bootstrap::ExitWatch* exit_watch = nullptr;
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
