#include "util/rank_format.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace colligo {

std::string name_ranks(const std::vector<int>& ranks) {
  return (ranks.size() == 1 ? "rank " : "ranks ") + rank_ranges(ranks, ", ");
}

std::string rank_ranges(const std::vector<int>& ranks, std::string_view separator) {
  std::string text;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += fmt::format("{}{}", first == 0 ? "" : separator, ranks[first]);
    if (last > first) text += fmt::format("-{}", ranks[last]);
  }
  return text;
}

std::string_view clip(std::string_view text, std::size_t limit) {
  while (limit > 0 && limit < text.size() && (text[limit] & 0xc0) == 0x80) --limit;
  return text.substr(0, limit);
}

void add_rank(std::vector<RanksByValue>& buckets, const std::string& view, int rank) {
  auto bucket = std::ranges::find(buckets, view, &RanksByValue::view);
  if (bucket == buckets.end()) bucket = buckets.insert(bucket, {view, {}});
  bucket->ranks.push_back(rank);
}

std::string list_views(const std::vector<RanksByValue>& buckets) {
  std::string text;
  for (const RanksByValue& bucket : buckets) text += fmt::format("\n  {}: {}", name_ranks(bucket.ranks), bucket.view);
  return text;
}

std::vector<int> minority(const std::vector<RanksByValue>& buckets) {
  const auto size = [](const RanksByValue& bucket) { return bucket.ranks.size(); };
  const std::size_t largest = size(*std::ranges::max_element(buckets, {}, size));
  const bool tie = std::ranges::count(buckets, largest, size) > 1;
  std::vector<int> ranks;
  for (const RanksByValue& bucket : buckets) {
    if (tie || size(bucket) < largest) ranks.insert(ranks.end(), bucket.ranks.begin(), bucket.ranks.end());
  }
  std::ranges::sort(ranks);
  return ranks;
}

}  // namespace colligo
