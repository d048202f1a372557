// Finds this process's rank, the job's size and its store, from the caller's options and the launcher's environment.
#pragma once

#include <colligo/group.hpp>
#include <cstdint>
#include <memory>
#include <string>

namespace colligo::bootstrap {

/// Who serves a job's store. Rank 0 serves a new one for each init.
enum class StoreServer : std::uint8_t { caller, launcher, rank_0 };

struct Placement {
  int rank = 0;
  int size = 1;
  std::shared_ptr<Store> store;  ///< Connected, and never null: a job of one rank gets a private store.
  std::string token;             ///< The job's secret; empty if the launcher hands out none.
  StoreServer server = StoreServer::caller;
  /// Set to `program_identity()` if nothing but a port tells this job from others. Its ranks must then agree on it.
  std::string program{};
};

/// Finds the placement and connects to the store. Throws InvalidArgument if a setting is wrong or missing. Throws
/// Timeout, naming rank 0, if the store that rank 0 serves does not appear, and PeerLost if a rank exits meanwhile.
Placement locate(const Options& options, Duration timeout);

}  // namespace colligo::bootstrap
