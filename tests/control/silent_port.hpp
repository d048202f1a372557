#pragma once

#include "bootstrap/support.hpp"

namespace colligo::control {

inline Endpoint on_loopback(int port) { return *Endpoint::parse(loopback, port); }

/// A listener whose backlog is full, so that the kernel ignores attempts to connect.
struct SilentPort : bootstrap::ReservedPort {
  SilentPort() {
    listen(socket.get(), 0);
    filler = bootstrap::connect_to(on_loopback(number));
    await(socket, POLLIN, Deadline(bootstrap::ample));
  }
  Descriptor filler;
};

}  // namespace colligo::control
