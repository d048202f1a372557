#include "fault/rank_map.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "util/rank_format.hpp"

namespace colligo::host {

int Party::rank_of(int in_job) const {
  const auto found = std::ranges::find(members, in_job);
  return found == members.end() ? -1 : static_cast<int>(found - members.begin());
}

bool Party::spans_hosts() const {
  return !std::ranges::all_of(members, [this](int member) { return job->is_local(member); });
}

std::vector<health::Id> Party::ids(const std::vector<int>& ranks) const {
  std::vector<health::Id> all(ranks.size());
  std::ranges::transform(ranks, all.begin(), [this](int rank) { return id(rank); });
  return all;
}

std::vector<int> Party::ranks_among(const std::set<health::Id>& ids) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size(); ++rank) {
    if (ids.contains(id(rank))) ranks.push_back(rank);
  }
  return ranks;
}

std::string Party::introduce(int rank) const { return fmt::format("rank {} {}", rank, whereabouts(rank)); }

std::string Party::introduce(const std::vector<int>& ranks) const {
  return ranks.size() == 1 ? introduce(ranks.front()) : name_ranks(ranks);
}

std::string Party::whereabouts(int rank) const {
  return job->identities[members[rank]].whereabouts(rank, members[rank]);
}

std::string Party::headline(const std::string& subject, const std::string& text) const {
  return fmt::format("colligo: group \"{}\"{}{}: {}", name, subject.empty() ? "" : ", ", subject, text);
}

Failure Party::late(const std::string& subject, std::vector<int> ranks, Duration timeout) const {
  const std::string text = fmt::format("timed out after {:g} s waiting for {}", seconds(timeout), introduce(ranks));
  return {Fault::timeout, std::move(ranks), headline(subject, text)};
}

}  // namespace colligo::host
