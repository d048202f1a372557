#include "host/segment.hpp"

#include <sys/mman.h>

namespace colligo::host {

Descriptor create_memory(std::size_t bytes) {
  Descriptor memory(checked(memfd_create("colligo", MFD_CLOEXEC), "create shared memory"));
  checked(ftruncate(memory.get(), static_cast<off_t>(bytes)), "size shared memory");
  return memory;
}

Segment map_memory(const Descriptor& memory) {
  const auto bytes = static_cast<std::size_t>(checked(lseek(memory.get(), 0, SEEK_END), "measure shared memory"));
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (start == MAP_FAILED) throw_errno("map shared memory");
  Segment segment(static_cast<std::byte*>(start), [bytes](std::byte* mapped) { munmap(mapped, bytes); });
  checked(madvise(start, bytes, MADV_DONTFORK), "keep shared memory from forked children");
  return segment;
}

}  // namespace colligo::host
