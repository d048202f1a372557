// Forwards the launcher's standard input to a rank 0 on another host. Each end runs on a thread that is never joined.
#pragma once

#include "control/socket.hpp"

namespace colligo::cli {

/// In the launcher: copies standard input to `socket`, and then ends the connection.
void send_input(control::Socket socket);

/// In the agent: replaces standard input with a pipe that gets what arrives on `socket`.
void receive_input(control::Socket socket);

}  // namespace colligo::cli
