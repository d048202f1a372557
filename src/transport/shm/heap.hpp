// The memory behind `Group::allocate`: one file for each process, which its peers map too.
//
// It belongs to no group, because torch makes a job of each group and passes one tensor to several. Thread-safe.
#pragma once

#include <memory>
#include <optional>

#include "util/bytes.hpp"
#include "util/descriptor.hpp"

namespace colligo::shm::heap {

/// Zeroed pages, which take up room only once they are touched. Null for no bytes.
std::shared_ptr<void> allocate(std::size_t bytes);

struct Place {
  std::shared_ptr<void> allocation;
  std::size_t offset;  ///< In the file.
  std::size_t file_size;
};

/// Where `bytes` lie, if they are within one allocation.
std::optional<Place> find(ConstBytes bytes);

/// The part of `length` bytes at `offset` that fills whole pages, as its start and end within them. May be empty.
std::pair<std::size_t, std::size_t> whole_pages(std::size_t offset, std::size_t length);

/// Puts new, private pages in place of those that allocated `bytes` fill, so that what a peer may yet write to them is
/// never seen. From then on the allocation is ordinary memory, which `find` does not know.
void withdraw(Bytes bytes);

/// The file. It never shrinks, so an offset that a peer has been given stays valid.
Descriptor file();

}  // namespace colligo::shm::heap
