#pragma once

#include <pthread.h>

#include <colligo/common.hpp>
#include <vector>

namespace colligo {

/// For a language binding, whose interpreter knows which threads may make calls.
///
/// A deadlock is an error only if no rank on it has another thread that could break it. By default that is any thread
/// of the program's, unless it sleeps until another wakes it. From now on, it is any that `list` returns. `list` is
/// called on a thread that waits in the library, only when a deadlock is suspected. It may block, and may throw.
COLLIGO_API void set_thread_lister(std::vector<pthread_t> (*list)());

}  // namespace colligo
