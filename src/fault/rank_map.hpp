#pragma once

#include "fault/failure.hpp"
#include "fault/peer_table.hpp"

namespace colligo::fault {

/// Maps a group's ranks to the job's processes, and formats them for error messages.
struct RankMap {
  std::shared_ptr<const PeerTable> job;
  std::string name;
  std::uint64_t context_id = 0;  ///< Equal on all members, and different for every group of every job.
  std::vector<int> members;      ///< Their ranks in the job.

  int size() const { return static_cast<int>(members.size()); }
  /// The group rank of the job rank `in_job`, or -1.
  int rank_of(int in_job) const;
  bool spans_hosts() const;

  Id id(int rank) const { return job->ids[members[rank]]; }
  std::vector<Id> ids(const std::vector<int>& ranks) const;
  /// The group ranks of those `ids` that are members, ascending.
  std::vector<int> ranks_among(const std::set<Id>& ids) const;

  /// "rank 2 (host node7, pid 31877)".
  std::string introduce(int rank) const;
  /// As above for one rank, and "ranks 0-1, 3" for several.
  std::string introduce(const std::vector<int>& ranks) const;
  /// "(host node7, pid 31877)".
  std::string whereabouts(int rank) const;
  /// Prefixes `text` with the group's name and `subject`, which is a call such as "call 12", or empty. Replaces
  /// control characters, since the name and `text` may come from users.
  std::string headline(const std::string& subject, const std::string& text) const;

  /// Builds the timeout failure of the call `subject`, which `ranks` (ascending) did not enter.
  Failure late(const std::string& subject, std::vector<int> ranks, Duration timeout) const;
};

}  // namespace colligo::fault
