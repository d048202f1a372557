#include "fault/peer_table.hpp"

#include <fmt/core.h>

#include "fault/heartbeat.hpp"
#include "util/serialize.hpp"

namespace colligo::fault {

using transport::PeerState;

std::string rpc_server_name(const std::string& fd_exchange) {
  return fmt::format("colligo-control-{}-{}", geteuid(), fd_exchange);
}

Loss PeerTable::loss(int other) const {
  if (is_local(other)) {
    const Presence presence = liveness->presence(other);
    return {presence == Presence::ended  ? PeerState::died
            : presence == Presence::left ? PeerState::left
                                         : PeerState::present,
            {}};
  }
  return heartbeat->with([&](const FailureDetector& detector) {
    const auto found = detector.losses().find(other);
    return found == detector.losses().end() ? Loss() : found->second;
  });
}

std::optional<RootCause> PeerTable::root_cause(int other) const {
  if (is_local(other)) return unpack<RootCause>(liveness->last_error(other));
  return unpack<RootCause>(
      heartbeat->with([&](const FailureDetector& detector) { return detector.last_error(other); }));
}

control::RpcFanout PeerTable::fanout(std::string request) const {
  const auto rpc_server = [this](int other) {
    return is_local(other) ? rpc_server_name(peer_infos[other].fd_exchange) : "";
  };
  return {{rpc_server, rpc_pool}, std::move(request)};
}

}  // namespace colligo::fault
