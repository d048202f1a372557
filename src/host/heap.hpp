// The memory behind `Group::allocate`: one file for each process, which its peers map to read.
//
// It belongs to no group, because torch makes a job of each group and passes one tensor to several. Thread-safe.
#pragma once

#include <memory>
#include <optional>

#include "base/bytes.hpp"
#include "base/descriptor.hpp"

namespace colligo::host::heap {

/// Zeroed pages, which take up room only once they are touched. Null for no bytes.
std::shared_ptr<void> allocate(std::size_t bytes);

/// Where in the file `bytes` lie, if they are within one allocation.
std::optional<std::size_t> find(ConstBytes bytes);

/// The file. It never shrinks, so a peer that has been given an offset can always read there.
Descriptor file();

}  // namespace colligo::host::heap
