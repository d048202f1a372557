#pragma once

#include <algorithm>
#include <map>
#include <vector>

namespace colligo::coll {

/// Which of a group's ranks share a host, as one of them sees it.
struct Topology {
  /// `hosts` lists each host's ranks, ascending.
  Topology(std::vector<std::vector<int>> hosts, int self) : ranks_on(std::move(hosts)), rank(self) {
    for (const auto& ranks : ranks_on) size += static_cast<int>(ranks.size());
    host_of.resize(size);
    local_rank_of.resize(size);
    rails = size;
    for (int each = 0; each < count(); ++each) {
      rails = std::min(rails, static_cast<int>(ranks_on[each].size()));
      for (int place = 0; place < std::ssize(ranks_on[each]); ++place) {
        host_of[ranks_on[each][place]] = each;
        local_rank_of[ranks_on[each][place]] = place;
      }
    }
    host = host_of[rank];
    local_rank = local_rank_of[rank];
  }

  /// Builds the topology from `labels`, an arbitrary host number for each rank. Hosts are ordered by their lowest
  /// ranks.
  static Topology of(const std::vector<int>& labels, int self) {
    std::map<int, std::size_t> index;
    std::vector<std::vector<int>> hosts;
    for (int each = 0; each < std::ssize(labels); ++each) {
      const auto [entry, fresh] = index.emplace(labels[each], hosts.size());
      if (fresh) hosts.emplace_back();
      hosts[entry->second].push_back(each);
    }
    return {std::move(hosts), self};
  }

  int count() const { return static_cast<int>(ranks_on.size()); }
  const std::vector<int>& locals() const { return ranks_on[host]; }
  bool alone() const { return locals().size() == 1; }

  /// Whether this rank is on a *rail*: the ranks with the same local rank, one from every host. Each rail carries its
  /// share of a large call over the network. Hosts {0, 1, 2} and {3, 4} have the rails {0, 3} and {1, 4}, and rank 2 is
  /// on none.
  bool on_rail() const { return local_rank < rails; }
  /// The rank on host `other` that is on this rank's rail.
  int partner(int other) const { return ranks_on[other][local_rank]; }

  std::vector<std::vector<int>> ranks_on;
  std::vector<int> host_of;
  std::vector<int> local_rank_of;
  int rank;
  int size = 0;
  int host = 0;
  int local_rank = 0;
  int rails = 0;
};

}  // namespace colligo::coll
