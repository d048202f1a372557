// What processes publish about themselves in a rendezvous, and its text form.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "fault/local_liveness.hpp"

namespace colligo::comm {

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

/// Formats a record as one line. A *list* is any number of such lines.
std::string write_record(const PeerRecord& record);

/// Rewrites a list host by host, with what the ranks of a host have in common given only once.
std::string compact_list(const std::string& list);

/// Returns the records of a list, sorted by rank. Throws Error if it is no list.
std::vector<PeerRecord> read_list(std::string_view list);

/// Returns the records of a compacted list that have the machine and user of `mine`, without parsing the others.
std::vector<PeerRecord> read_host(std::string_view list, const PeerRecord& mine);

}  // namespace colligo::comm
