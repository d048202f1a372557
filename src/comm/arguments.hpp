// What a rank can tell about a call on its own. Each function returns what is wrong, or nothing.
#pragma once

#include <colligo/call.hpp>
#include <string>
#include <vector>

namespace colligo::comm {

std::string check_call(const Call& call, int rank, int ranks);

/// `role` is "destination" or "source".
std::string check_message(const ConstBuffer& data, std::string_view role, int peer, int ranks,
                          std::optional<Duration> timeout);

std::string check_members(const std::vector<int>& members, int rank, int ranks);

}  // namespace colligo::comm
