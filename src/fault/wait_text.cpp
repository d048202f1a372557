#include "fault/wait_text.hpp"

#include <fmt/core.h>

#include "fault/status_registry.hpp"

namespace colligo::fault {

std::string process_name(const RankMap& rank_map, Id who) {
  if (const std::vector<int> ranks = rank_map.ranks_among({who}); !ranks.empty()) {
    return fmt::format("rank {}", ranks.front());
  }
  const std::shared_ptr<const PeerTable> job = rank_map.job->registry->widest(rank_map.job);
  const auto rank = job->ranks.find(who);
  if (rank == job->ranks.end()) return "a process of another job";
  return fmt::format("the job's rank {} {}", rank->second, job->peer_infos[rank->second].whereabouts(0, 0));
}

std::string chain_text(const RankMap& rank_map, const std::vector<Step>& steps) {
  constexpr std::size_t max_steps = 8;
  std::string text;
  for (std::size_t i = 0; i < std::min(steps.size(), max_steps); ++i) {
    const auto& [who, where, next] = steps[i];
    const std::string awaited = where.call == Wait::callback ? "another callback"
                                : next == who                ? "itself"
                                                             : process_name(rank_map, next);
    text += fmt::format("\n  {} waits in group \"{}\", {}, for {}{}{}", process_name(rank_map, who), where.name,
                        where.subject, awaited, where.hint.empty() ? "" : "; ", where.hint);
  }
  return steps.size() > max_steps ? text + "\n  ..." : text;
}

std::string cycle_text(const RankMap& rank_map, const std::vector<Step>& steps) {
  const bool callbacks = steps.size() == 1 && steps.front().where.call == Wait::callback;
  return fmt::format("\n  {} wait for each other in a cycle:{}", callbacks ? "callbacks" : "ranks",
                     chain_text(rank_map, steps));
}

}  // namespace colligo::fault
