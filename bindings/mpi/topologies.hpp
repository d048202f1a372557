// The Cartesian or graph topology of a communicator.
#pragma once

#include <vector>

#include "abi.hpp"

namespace colligo::mpi {

struct Topology {
  int kind;  ///< MPI_CART, MPI_GRAPH or MPI_DIST_GRAPH.

  /// This rank's neighbours, in the order of the blocks of a neighbourhood collective. Some may be MPI_PROC_NULL.
  std::vector<int> sources{};
  std::vector<int> destinations{};

  // A grid.
  std::vector<int> dimensions{};
  std::vector<int> periods{};

  // A graph that every rank knows.
  std::vector<int> index{};
  std::vector<int> edges{};

  // A distributed graph.
  bool is_weighted = false;
  std::vector<int> source_weights{};
  std::vector<int> destination_weights{};
};

}  // namespace colligo::mpi
