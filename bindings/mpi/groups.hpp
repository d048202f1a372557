// MPI's groups, which are only lists of processes. What Colligo calls a group is a communicator in MPI.
#pragma once

#include <span>
#include <vector>

#include "abi.hpp"

namespace colligo::mpi {

/// Each member's rank in MPI_COMM_WORLD.
using Members = std::vector<int>;

const Members& members_of(MPI_Group handle);
MPI_Group add_group(Members members);

/// The rank among `group` of each of `members`, or MPI_UNDEFINED.
std::vector<int> ranks_in(const Members& group, std::span<const int> members);

/// MPI_IDENT, MPI_SIMILAR or MPI_UNEQUAL.
int compare_members(const Members& one, const Members& other);

}  // namespace colligo::mpi
