// Who this process is and where its job meets, from the caller's options and the launcher's environment.
#pragma once

#include <colligo/group.hpp>
#include <memory>
#include <string>

namespace colligo::bootstrap {

struct Placement {
  int rank = 0;
  int size = 1;
  std::shared_ptr<Store> store;  ///< Connected, and never null: a process alone gets one in its own memory.
  std::string token;             ///< The job's secret; empty if the launcher hands out none.
};

/// Throws InvalidArgument for what is wrong or cannot be found, and Timeout, naming rank 0, if the store that rank 0
/// serves does not appear.
Placement locate(const Options& options, Duration timeout);

}  // namespace colligo::bootstrap
