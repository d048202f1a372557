#pragma once

#include <colligo/common.hpp>
#include <map>
#include <string>

namespace colligo::fault {

/// For each address with which this host is exchanging data over TCP, the longest round trip that the kernel has
/// measured on those connections. They may be any process's, so this covers the other ranks and UCX too. An address
/// from which nothing has come lately is left out: its host is cut off, not slow.
std::map<std::string, Duration> current_round_trips();

}  // namespace colligo::fault
