#pragma once

#include <cstddef>
#include <memory>

#include "util/descriptor.hpp"

namespace colligo::shm {

/// Shared memory. It has no name, so it goes with its last mapping, and a forked child does not inherit it.
using Segment = std::shared_ptr<std::byte>;

/// Zeroed memory, which takes up room only where it is touched.
Descriptor create_memory(std::size_t bytes);

/// To at least `needed` bytes, and to `wanted` if the process may have files of that size. Returns the new size.
std::size_t grow_memory(const Descriptor& memory, std::size_t needed, std::size_t wanted);

/// Maps all of `memory`. The descriptor can be closed afterwards.
Segment map_memory(const Descriptor& memory);

}  // namespace colligo::shm
