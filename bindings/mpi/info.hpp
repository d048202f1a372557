// Info objects: lists of hints, each a key and a value.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "abi.hpp"

namespace colligo::mpi {

struct Info {
  void set(const std::string& key, const std::string& value);
  std::optional<std::string> get(const std::string& key) const;

  std::vector<std::pair<std::string, std::string>> entries;  ///< In the order of their insertion.
};

/// For an argument that gives hints, where MPI_INFO_NULL gives none.
const Info& hints_of(MPI_Info handle);

MPI_Info add_info(Info info);

/// What MPI_INFO_ENV holds.
Info& environment_info();

}  // namespace colligo::mpi
