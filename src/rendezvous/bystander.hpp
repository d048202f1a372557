// Ranks that lose a peer often end before that peer does. This keeps `colligo run` from taking them for the cause.
#pragma once

#include <sys/types.h>

#include <colligo/store.hpp>

namespace colligo::rendezvous {

/// Tells `colligo run`, if it started this process, that another rank has made one of its calls fail.
void declare_bystander() noexcept;

/// For the launcher: whether a process in that process group, on the job's host with that index, has said so.
bool is_bystander(Store& store, int node, pid_t process_group);

}  // namespace colligo::rendezvous
