// How the processes of a job find each other through a store.
#pragma once

#include <colligo/store.hpp>
#include <functional>
#include <string>
#include <vector>

#include "fault/local_liveness.hpp"

namespace colligo::context {

/// What a process says about itself.
struct Card {
  std::string version;
  int rank = 0;
  int size = 0;
  std::string machine;  ///< Equal for processes that can reach each other's doors.
  std::string nonce;
  host::Identity identity;
  bool veteran = false;  ///< It is in the job already, and meets those that replace lost ranks.
  int port = 0;          ///< With the addresses, only once the job is known to span hosts.
  std::vector<std::string> addresses{};

  /// This process's.
  static Card draw(int rank, int size, const std::string& door);
};

/// Returns everyone's card, by rank. Throws, on all who came, an error that names a missing or duplicate rank, or
/// one with another version or size. A store can host any number of meetings, one after another.
std::vector<Card> meet(Store& store, const Card& mine, Duration timeout, const std::function<bool()>& interrupted);

/// The cards of those that wait in the meeting that is open, by rank. Some of them may have died since.
std::vector<Card> waiting(Store& store);

/// Starts that meeting afresh, which leaves out those that have died.
void call_again(Store& store);

}  // namespace colligo::context
