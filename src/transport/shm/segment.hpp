#pragma once

#include <cstddef>
#include <memory>

#include "util/descriptor.hpp"

namespace colligo::shm {

/// A mapping of shared memory. The memory has no name, so it is freed with its last mapping. A forked child does not
/// inherit the mapping.
using Segment = std::shared_ptr<std::byte>;

/// Creates a zeroed memfd, which uses memory only where it is touched.
Descriptor create_memory(std::size_t bytes);

/// Grows `memory` to `wanted` bytes, or to the file size limit if that is lower. Throws if the limit is below `needed`.
/// Returns the new size.
std::size_t grow_memory(const Descriptor& memory, std::size_t needed, std::size_t wanted);

/// Maps all of `memory`. The descriptor can be closed afterwards.
Segment map_memory(const Descriptor& memory);

}  // namespace colligo::shm
