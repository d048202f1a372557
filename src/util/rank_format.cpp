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

void enlist(std::vector<Camp>& camps, const std::string& view, int rank) {
  auto camp = std::ranges::find(camps, view, &Camp::view);
  if (camp == camps.end()) camp = camps.insert(camp, {view, {}});
  camp->ranks.push_back(rank);
}

std::string list_views(const std::vector<Camp>& camps) {
  std::string text;
  for (const Camp& camp : camps) text += fmt::format("\n  {}: {}", name_ranks(camp.ranks), camp.view);
  return text;
}

std::vector<int> minority(const std::vector<Camp>& camps) {
  const auto size = [](const Camp& camp) { return camp.ranks.size(); };
  const std::size_t largest = size(*std::ranges::max_element(camps, {}, size));
  const bool tie = std::ranges::count(camps, largest, size) > 1;
  std::vector<int> ranks;
  for (const Camp& camp : camps) {
    if (tie || size(camp) < largest) ranks.insert(ranks.end(), camp.ranks.begin(), camp.ranks.end());
  }
  std::ranges::sort(ranks);
  return ranks;
}

}  // namespace colligo
