// Describes how processes exited, and kills those that a job leaves behind.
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

/// Whether a signal has stopped `pid`, or `pid` is a wrapper whose children are all stopped.
bool is_frozen(pid_t pid);

/// Kills and reaps this process's children until it has none. In a subreaper, that covers all descendants.
void kill_children();

/// Waits up to `patience` for the children to exit, then calls `kill_children`. SIGCHLD must be blocked.
void end_children(Duration patience);

void kill_session(pid_t session);

}  // namespace colligo::cli
