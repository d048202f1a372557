// `colligo bench`: checks and times collectives and messages through the public API.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace colligo::cli {

/// The command's flags, as typed.
struct BenchOptions {
  std::optional<int> ranks;  ///< How many ranks to start. If unset, this process is one rank of its launcher's job.
  std::vector<std::string> ops{"all_reduce"};
  std::vector<std::string> sizes{"32", "1K", "16K", "256K", "4M", "64M"};
  std::string dtype = "float32";
  bool json = false;
  bool shared = false;
  bool placement_invariant = false;
};

/// Returns the exit status. Throws InvalidArgument for bad flags, before any rank starts.
int bench(const BenchOptions& options);

}  // namespace colligo::cli
