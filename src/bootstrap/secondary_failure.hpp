// What a rank tells `colligo run` about itself, through the launcher's store.
#pragma once

#include <sys/types.h>

#include <colligo/store.hpp>

namespace colligo::bootstrap {

/// The variable that says how often this rank has been replaced. The name is torchrun's.
inline constexpr const char* restart_count = "TORCHELASTIC_RESTART_COUNT";

/// Tells `colligo run`, if it started this process, that another rank has made one of its calls fail. Ranks that lose
/// a peer often end before that peer does, and must not be taken for the cause.
void report_secondary_failure() noexcept;

/// For the launcher: whether a process in that process group, on the job's host with that index, has said so.
bool is_secondary_failure(Store& store, int node, pid_t process_group);

/// Tells `colligo run`, if it started this process as a replacement, that it has met other ranks and so is at work.
void declare_joined() noexcept;

/// For the launcher: whether that replacement has said so.
bool has_joined(Store& store, int rank, int restarts);

}  // namespace colligo::bootstrap
