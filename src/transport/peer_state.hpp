#pragma once

#include <cstdint>

namespace colligo::transport {

/// What is known of a rank on another host.
enum class PeerState : std::uint8_t { present, left, died, unreachable, cut_off };

}  // namespace colligo::transport
