// Finds this process's rank, the job's size and its store, from the caller's options and the launcher's environment.
#pragma once

#include <colligo/group.hpp>
#include <memory>
#include <string>

namespace colligo::bootstrap {

struct Placement {
  int rank = 0;
  int size = 1;
  std::shared_ptr<Store> store;  ///< Connected, and never null: a job of one rank gets a private store.
  std::string token;             ///< The job's secret; empty if the launcher hands out none.
};

/// Finds the placement and connects to the store. Throws InvalidArgument if a setting is wrong or missing. Throws
/// Timeout, naming rank 0, if the store that rank 0 serves does not appear.
Placement locate(const Options& options, Duration timeout);

}  // namespace colligo::bootstrap
