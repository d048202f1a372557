#include "transport/shm/segment.hpp"

#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <colligo/error.hpp>

namespace colligo::shm {

Descriptor create_memory(std::size_t bytes) {
  const StandardStreamsGuard guard;
  Descriptor memory(checked(memfd_create("colligo", MFD_CLOEXEC), "create shared memory"));
  grow_memory(memory, bytes, bytes);
  return memory;
}

std::size_t grow_memory(const Descriptor& memory, std::size_t needed, std::size_t wanted) {
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);  // Growing a file past this limit would raise SIGXFSZ.
  if (needed > limit.rlim_cur) {
    throw Error(
        fmt::format("colligo: cannot size shared memory to {} bytes: `ulimit -f` allows {}", needed, limit.rlim_cur));
  }
  const std::size_t size = std::min<std::size_t>(wanted, limit.rlim_cur);
  checked(ftruncate(memory.get(), static_cast<off_t>(size)), "size shared memory");
  return size;
}

Segment map_memory(const Descriptor& memory) {
  const auto bytes = static_cast<std::size_t>(checked(lseek(memory.get(), 0, SEEK_END), "measure shared memory"));
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (start == MAP_FAILED) throw_errno("map shared memory");
  Segment segment(static_cast<std::byte*>(start), [bytes](std::byte* mapped) { munmap(mapped, bytes); });
  checked(madvise(start, bytes, MADV_DONTFORK), "keep shared memory from forked children");
  return segment;
}

}  // namespace colligo::shm
