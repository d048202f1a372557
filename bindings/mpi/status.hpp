// The status of a completed request.
#pragma once

#include <cstddef>

#include "abi.hpp"

namespace colligo::mpi {

inline constexpr MPI_Status empty_status{0, 0, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_SUCCESS};

inline MPI_Count bytes_in(const MPI_Status& status) {
  return MPI_Count{static_cast<std::uint32_t>(status.count_hi_and_cancelled) >> 1} << 32 |
         static_cast<std::uint32_t>(status.count_lo);
}

inline void set_bytes(MPI_Status& status, MPI_Count bytes) {
  status.count_lo = static_cast<int>(bytes);
  status.count_hi_and_cancelled = static_cast<int>(bytes >> 32 << 1) | (status.count_hi_and_cancelled & 1);
}

inline void set_cancelled(MPI_Status& status, int flag) {
  status.count_hi_and_cancelled = (status.count_hi_and_cancelled & ~1) | (flag != 0 ? 1 : 0);
}

inline bool is_wanted(const MPI_Status* status) {
  return status != nullptr && !has_address(status, status_ignore_address);
}

/// Stores `status` for the program, unless it passed MPI_STATUS_IGNORE. As the standard asks, MPI_ERROR stays as it is.
inline void give_status(const MPI_Status& status, MPI_Status* to) {
  if (!is_wanted(to)) return;
  *to = {status.count_lo, status.count_hi_and_cancelled, status.MPI_SOURCE, status.MPI_TAG, to->MPI_ERROR};
}

}  // namespace colligo::mpi
