#pragma once

#include <cstdint>

namespace colligo {

/// The kind of a group's failure. Each has a public error type.
enum class Fault : std::uint32_t { mismatch, peer_lost, unresponsive, timeout, aborted };

}  // namespace colligo
