#pragma once

#include "control/connection_manager.hpp"

namespace colligo::bootstrap {

/// Given the addresses of a connection to a peer, returns those for one more through each other network card that has
/// a route to one of `peer_addresses`. Only cards with one of `local_addresses()` count. It asks the routing tables
/// and sends nothing, so whether the peer answers there is left to the dial.
///
/// Returns none once this process has used half of its descriptors, which are then kept for what it cannot do without.
std::vector<control::PathAddresses> further_paths(const control::PathAddresses& first,
                                                  std::vector<std::string> peer_addresses);

}  // namespace colligo::bootstrap
