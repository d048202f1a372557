#pragma once

#include "fault/peer_query.hpp"
#include "fault/rank_map.hpp"

namespace colligo::fault {

/// Finds out whether one of this rank's ancestors in a tree of ranks waits in the same collective. If so, this rank
/// leaves the hang detection to the ranks above it. Otherwise ranks that began to wait together would all query each
/// other, and the TLS handshakes would overload hosts that were only slow.
///
/// The parent of rank r is r / `fan_in`, and the ranks below `fan_in` have none. Ancestors are asked one at a time,
/// nearest first, so a rank usually needs one connection for this. Each silent one delays the detection by a quarter of
/// `PeerTable::longest_silence`.
class AncestorProbe {
 public:
  static constexpr int fan_in = 8;

  enum class Result : std::uint8_t { pending, found, none };

  /// `rank` is this process's rank in `rank_map`, which must outlive the probe.
  AncestorProbe(const RankMap& rank_map, int rank);

  /// Makes progress without blocking. `own` is this rank's wait.
  Result advance(const Wait& own);

 private:
  void ask_parent();

  const RankMap& rank_map_;
  int ancestor_;  // The one being asked, or 0 if none is left.
  PeerQuery query_;
};

}  // namespace colligo::fault
