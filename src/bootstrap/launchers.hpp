// What launchers tell a process through its environment.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace colligo::bootstrap {

struct Launch {
  std::string launcher;  ///< Its name in errors; empty if there is none.
  std::optional<int> rank{};
  std::optional<int> size{};
  std::string store{};   ///< Where the launcher itself serves a store, if it does.
  std::string job{};     ///< Equal on all of the job's ranks and unlike any other job's here; empty if unknown.
  std::string parent{};  ///< Stands in for `job` on one host, if the launcher starts ranks itself.
  std::optional<int> hosts{};
  std::optional<int> local_size{};  ///< Ranks on this host.
  bool serves_mpi = false;          ///< Whether MPI can start here, and so be asked for what is missing.
  /// Names of rank 0's host, if the launcher or the scheduler around it knows any. It may have to ask.
  std::vector<std::string> (*first_host)() = [] { return std::vector<std::string>(); };
};

/// The account of the innermost launcher. Throws InvalidArgument if a variable that it needs is malformed.
Launch find_launch();

}  // namespace colligo::bootstrap
