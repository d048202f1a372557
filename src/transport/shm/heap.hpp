// The memory behind `Group::allocate`: one file for each process, which its peers map too.
//
// The heap belongs to the process, not to a group, because torch runs a separate `init` for each group and may pass one
// tensor to several. A forked child gets a private copy of each allocation, as it was at the fork. Thread-safe.
#pragma once

#include <memory>
#include <optional>

#include "util/bytes.hpp"
#include "util/descriptor.hpp"

namespace colligo::shm::heap {

/// Returns zeroed pages, which use memory only once they are touched. Null if `bytes` is 0.
std::shared_ptr<void> allocate(std::size_t bytes);

struct Place {
  std::shared_ptr<void> allocation;
  std::size_t offset;  ///< In the file.
  std::size_t file_size;
};

/// Locates `bytes` in the heap. Returns nothing unless they lie within one allocation.
std::optional<Place> find(ConstBytes bytes);

/// Returns the start and end of the whole pages within the `length` bytes at `offset`, relative to `offset`. The range
/// may be empty.
std::pair<std::size_t, std::size_t> whole_pages(std::size_t offset, std::size_t length);

/// Replaces the whole pages within `bytes`, which must be allocated, with new private pages, so that a late write by a
/// peer is never seen. From then on the allocation is ordinary memory, and `find` does not return it.
void withdraw(Bytes bytes);

/// Returns a new descriptor of the heap's file. The file never shrinks, so an offset given to a peer stays valid.
Descriptor file();

}  // namespace colligo::shm::heap
