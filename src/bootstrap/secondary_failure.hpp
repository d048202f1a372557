// What a rank tells `colligo run` about itself, through the launcher's store.
#pragma once

#include <sys/types.h>

#include <colligo/store.hpp>

namespace colligo::bootstrap {

/// The variable that says how often this rank has been replaced. The name is torchrun's.
inline constexpr const char* restart_count = "TORCHELASTIC_RESTART_COUNT";

/// Tells `colligo run`, if it started this process, that a call failed here because of another rank. A rank that loses
/// a peer often exits before that peer does, and the launcher must not report it as the root cause.
void report_secondary_failure() noexcept;

/// For the launcher: whether a process in `process_group` on host number `node` has called `report_secondary_failure`.
bool is_secondary_failure(Store& store, int node, pid_t process_group);

/// Tells `colligo run`, if it started this process as a replacement, that the process has joined the other ranks.
void declare_joined() noexcept;

/// For the launcher: whether replacement number `restarts` of `rank` has called `declare_joined`.
bool has_joined(Store& store, int rank, int restarts);

}  // namespace colligo::bootstrap
