#pragma once

#include <cstdint>

namespace colligo::health {

/// What is known of a rank on another host.
enum class Fate : std::uint8_t { present, left, died, unreachable, cut_off };

}  // namespace colligo::health
