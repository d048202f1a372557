// Argument checks that need no communication. Those that return a string return "" if all is valid.
#pragma once

#include <colligo/call.hpp>
#include <string>
#include <vector>

namespace colligo::comm {

/// Thrown by the first check that fails. Using an exception keeps string handling off the path of a valid call.
struct ArgumentError {
  std::string text;
};

std::string check_call(const Call& call, int rank, int ranks);

/// Throws ArgumentError.
void check_message(const ConstBuffer& data, bool sending, int peer, int ranks, const MessageOptions& options);

bool overlap(const ConstBuffer& left, const ConstBuffer& right);

std::string check_members(const std::vector<int>& members, int rank, int ranks);

}  // namespace colligo::comm
