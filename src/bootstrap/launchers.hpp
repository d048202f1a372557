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
  std::string store{};       ///< Where the launcher itself serves a store, if it does.
  std::string job{};         ///< A job id: equal on all ranks, and unique among jobs here. Empty if unknown.
  std::string parent{};      ///< The launcher's pid, as text. It replaces a missing `job` on one host.
  bool job_is_port = false;  ///< `job` is only MASTER_PORT, which an unrelated job may have too.
  bool by_hand = false;      ///< The user or a script has set torchrun's variables.
  std::optional<int> hosts{};
  std::optional<int> local_size{};  ///< Ranks on this host.
  bool serves_mpi = false;          ///< Whether MPI can be initialised here, to supply what the variables lack.
  /// Returns names of rank 0's host, if the launcher or its scheduler knows any. It may have to query the scheduler.
  std::vector<std::string> (*first_host)() = [] { return std::vector<std::string>(); };
};

/// Reads the variables of the innermost launcher. Throws InvalidArgument if one that it needs is malformed.
Launch find_launch();

}  // namespace colligo::bootstrap
