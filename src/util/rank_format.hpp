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

/// The ranks that reported the same value, `view`. A list of these buckets shows how ranks disagree.
struct RanksByValue {
  std::string view;
  std::vector<int> ranks;
};

/// Adds `rank` to the bucket that holds `view`, and creates that bucket if there is none.
void add_rank(std::vector<RanksByValue>& buckets, const std::string& view, int rank);

/// Formats each bucket on a line of its own, as "ranks 0-1: VIEW". Each line starts with a line break.
std::string list_views(const std::vector<RanksByValue>& buckets);

/// The ranks outside the largest bucket, ascending. If several buckets tie for the largest, returns all ranks.
std::vector<int> minority(const std::vector<RanksByValue>& buckets);

}  // namespace colligo
