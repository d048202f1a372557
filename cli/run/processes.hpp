// How processes ended, and how to end those of a job that are left.
#pragma once

#include <sys/types.h>

#include <colligo/common.hpp>
#include <string>

namespace colligo::cli {

/// Such as "SIGTERM".
std::string signal_name(int number);

// These two take a status from waitpid.
std::string describe_end(int status);  ///< "exited with status 3", or "was killed by SIGSEGV (signal 11)".
int shell_status(int status);          ///< The exit code, or 128 plus the signal.

/// Whether a signal has stopped this process or a descendant, such as the program that a wrapper runs.
bool is_frozen(pid_t pid);

/// Kills and reaps this process's children until it has none. In a subreaper that takes in all descendants.
void kill_children();

/// The same, after giving them that long to end by themselves. SIGCHLD must be blocked.
void end_children(Duration patience);

void kill_session(pid_t session);

}  // namespace colligo::cli
