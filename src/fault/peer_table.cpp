#include "fault/peer_table.hpp"

#include <fmt/core.h>

#include "fault/heartbeat.hpp"
#include "util/serialize.hpp"

namespace colligo::host {

using health::Fate;
using health::Monitor;

std::string clerk_name(const std::string& door) { return fmt::format("colligo-clerk-{}-{}", geteuid(), door); }

health::Loss Job::loss(int other) const {
  if (is_local(other)) {
    const Presence presence = roster->presence(other);
    return {presence == Presence::ended ? Fate::died : presence == Presence::left ? Fate::left : Fate::present, {}};
  }
  return heartbeat->with([&](const Monitor& monitor) {
    const auto found = monitor.losses().find(other);
    return found == monitor.losses().end() ? health::Loss() : found->second;
  });
}

std::optional<health::Excuse> Job::excuse(int other) const {
  if (is_local(other)) return unpack<health::Excuse>(roster->last_words(other));
  return unpack<health::Excuse>(heartbeat->with([&](const Monitor& monitor) { return monitor.last_words(other); }));
}

net::Canvass Job::canvass(std::string question) const {
  const auto clerk = [this](int other) { return is_local(other) ? clerk_name(identities[other].door) : ""; };
  return {{clerk, switchboard}, std::move(question)};
}

}  // namespace colligo::host
