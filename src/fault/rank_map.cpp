#include "fault/rank_map.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "util/printable.hpp"
#include "util/rank_format.hpp"

namespace colligo::fault {

int RankMap::rank_of(int in_job) const {
  const auto found = std::ranges::find(members, in_job);
  return found == members.end() ? -1 : static_cast<int>(found - members.begin());
}

bool RankMap::spans_hosts() const {
  return !std::ranges::all_of(members, [this](int member) { return job->is_local(member); });
}

std::vector<Id> RankMap::ids(const std::vector<int>& ranks) const {
  std::vector<Id> all(ranks.size());
  std::ranges::transform(ranks, all.begin(), [this](int rank) { return id(rank); });
  return all;
}

std::vector<int> RankMap::ranks_among(const std::set<Id>& ids) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size(); ++rank) {
    if (ids.contains(id(rank))) ranks.push_back(rank);
  }
  return ranks;
}

std::string RankMap::introduce(int rank) const { return fmt::format("rank {} {}", rank, whereabouts(rank)); }

std::string RankMap::introduce(const std::vector<int>& ranks) const {
  return ranks.size() == 1 ? introduce(ranks.front()) : name_ranks(ranks);
}

std::string RankMap::whereabouts(int rank) const {
  return job->peer_infos[members[rank]].whereabouts(rank, members[rank]);
}

std::string RankMap::headline(const std::string& subject, const std::string& text) const {
  return printable_lines(
      fmt::format("colligo: group \"{}\"{}{}: {}", printable(name), subject.empty() ? "" : ", ", subject, text));
}

Failure RankMap::late(const std::string& subject, std::vector<int> ranks, Duration timeout) const {
  const std::string text = fmt::format("timed out after {:g} s waiting for {}", seconds(timeout), introduce(ranks));
  return {Fault::timeout, std::move(ranks), headline(subject, text)};
}

}  // namespace colligo::fault
