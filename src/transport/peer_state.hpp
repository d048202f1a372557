#pragma once

#include <cstdint>

namespace colligo::transport {

/// What is known about a peer process. It has `left` after a clean shutdown, and `died` if it ended without one. It is
/// `unreachable` if connecting to it failed, and `cut_off` if its host has stopped answering.
enum class PeerState : std::uint8_t { present, left, died, unreachable, cut_off };

}  // namespace colligo::transport
