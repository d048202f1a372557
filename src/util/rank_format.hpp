// Choosing the ranks that an error is about, and wording it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace colligo {

/// "rank 2" or "ranks 0-1, 3", from an ascending list.
std::string name_ranks(const std::vector<int>& ranks);

/// "4-7,0", in the order given.
std::string rank_ranges(const std::vector<int>& ranks, std::string_view separator = ",");

/// At most `limit` bytes from the start of `text`, without cutting a UTF-8 character in two.
std::string_view clip(std::string_view text, std::size_t limit);

/// Ranks that say the same thing.
struct RanksByValue {
  std::string view;
  std::vector<int> ranks;
};

/// Adds `rank` to the bucket that holds `view`, founding it if need be.
void add_rank(std::vector<RanksByValue>& buckets, const std::string& view, int rank);

/// A line for each bucket, each after a line break.
std::string list_views(const std::vector<RanksByValue>& buckets);

/// The ranks outside the largest bucket, ascending. If no bucket is the largest, nobody is right: all ranks.
std::vector<int> minority(const std::vector<RanksByValue>& buckets);

}  // namespace colligo
