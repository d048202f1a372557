// What the kernel says about threads and processes, for the diagnosis of hangs.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <set>

namespace colligo {

/// Whether a signal or a debugger has stopped the process.
bool is_stopped(pid_t process);

/// Whether this process's thread is *idle*: asleep, with no timeout, on a futex that only this process can reach. So
/// only another of its threads can wake it. The workers of OpenMP, BLAS and most other pools sleep like that.
bool is_idle(pid_t thread);

/// Returns nothing unless all of the program's threads but `except` are idle. Otherwise returns a digest of their
/// context switches. If two calls return the same one, none of those threads has run in between.
std::optional<std::uint64_t> digest_of_idle_threads(const std::set<pid_t>& except);

}  // namespace colligo
