// Formats chains and cycles of waits, for an error in the group of `rank_map`. Each line starts with a line break.
#pragma once

#include "fault/rank_map.hpp"

namespace colligo::fault {

/// Names `who` by its rank in the group if it is a member, and otherwise by its rank in the job.
std::string process_name(const RankMap& rank_map, Id who);

std::string chain_text(const RankMap& rank_map, const std::vector<Step>& steps);
std::string cycle_text(const RankMap& rank_map, const std::vector<Step>& steps);

}  // namespace colligo::fault
