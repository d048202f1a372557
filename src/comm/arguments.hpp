// Argument checks that need no communication. Each `check_` function returns an error text, or "" if all is valid.
#pragma once

#include <colligo/call.hpp>
#include <string>
#include <vector>

namespace colligo::comm {

std::string check_call(const Call& call, int rank, int ranks);

std::string check_message(const ConstBuffer& data, bool sending, int peer, int ranks, const MessageOptions& options);

bool overlap(const ConstBuffer& left, const ConstBuffer& right);

std::string check_members(const std::vector<int>& members, int rank, int ranks);

}  // namespace colligo::comm
