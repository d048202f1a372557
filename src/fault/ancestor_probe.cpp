#include "fault/ancestor_probe.hpp"

#include <algorithm>

#include "fault/rpc_request.hpp"
#include "util/serialize.hpp"

namespace colligo::fault {

// The request names `Wait::message` in place of the real call. Otherwise the ancestor would record this rank as its
// `lowest_asker`, and leave the hang detection to this rank.
AncestorProbe::AncestorProbe(const RankMap& rank_map, int rank)
    : rank_map_(rank_map),
      ancestor_(rank),
      query_(*rank_map.job, pack(RpcRequest{RpcRequest::Topic::snapshot, rank_map.context_id, Wait::message})) {
  ask_parent();
}

void AncestorProbe::ask_parent() {
  query_.forget(rank_map_.members[ancestor_]);
  ancestor_ /= fan_in;
  if (ancestor_ > 0) query_.ask(rank_map_.members[ancestor_]);
}

AncestorProbe::Result AncestorProbe::advance(const Wait& own) {
  // Compare the subjects too, because all steps of creating a group have the call number 0.
  const auto is_own = [&](const Wait& wait) { return wait.is_same_call(own) && wait.subject == own.subject; };
  for (const auto& answer : query_.advance({})) {
    const auto snapshot = unpack<RankSnapshot>(answer.bytes);
    if (snapshot && std::ranges::any_of(snapshot->waits, is_own)) return Result::found;
    ask_parent();
  }
  for (const auto& [rank, silence] : query_.silences()) {
    if (silence >= rank_map_.job->longest_silence() / 4) ask_parent();
  }
  return ancestor_ > 0 ? Result::pending : Result::none;
}

}  // namespace colligo::fault
