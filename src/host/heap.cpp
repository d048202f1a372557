#include "host/heap.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

#include <bit>
#include <map>
#include <mutex>

#include "base/process.hpp"
#include "host/segment.hpp"

namespace colligo::host::heap {
namespace {

class Heap {
 public:
  static Heap& of_this_process() {
    // Never destroyed, since arrays may outlive all else. A forked child starts a heap of its own.
    static Heap* heap = [] {
      pthread_atfork(nullptr, nullptr, [] { heap = new Heap; });
      return new Heap;
    }();
    return *heap;
  }

  std::shared_ptr<void> allocate(std::size_t bytes) {
    const std::size_t length = round_up(bytes, getpagesize());
    std::shared_ptr<void> allocation;  // Outlives the lock, which its deleter takes.
    const std::lock_guard lock(mutex_);
    if (!file_) file_ = create_memory(0);
    const std::size_t offset = first_gap(length);
    if (offset + length > size_) {
      // By doubling, because every peer then has to map it again.
      checked(ftruncate(file_.get(), static_cast<off_t>(std::bit_ceil(offset + length))), "size shared memory");
      size_ = std::bit_ceil(offset + length);
    }
    void* start = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), static_cast<off_t>(offset));
    if (start == MAP_FAILED) throw_errno("map shared memory");
    allocation.reset(start, [this, offset, length](void* mapped) { release(mapped, offset, length); });
    taken_[offset] = length;
    blocks_[static_cast<std::byte*>(start)] = {allocation, offset, length};
    return allocation;
  }

  std::optional<Place> find(ConstBytes bytes) {
    const std::lock_guard lock(mutex_);
    const auto found = holder_of(bytes);
    if (found == blocks_.end()) return std::nullopt;
    return Place{found->second.allocation.lock(), found->second.offset + (bytes.data() - found->first), size_};
  }

  void forget(ConstBytes bytes) {
    const std::lock_guard lock(mutex_);
    if (const auto found = holder_of(bytes); found != blocks_.end()) blocks_.erase(found);
  }

  Descriptor file() {
    const std::lock_guard lock(mutex_);
    return Descriptor(checked(fcntl(file_.get(), F_DUPFD_CLOEXEC, 0), "share allocated memory"));
  }

 private:
  struct Block {
    std::weak_ptr<void> allocation;
    std::size_t offset = 0;
    std::size_t length = 0;
  };
  using Blocks = std::map<const std::byte*, Block, std::greater<>>;  // By address, downwards.

  Blocks::iterator holder_of(ConstBytes bytes) {
    const auto found = blocks_.lower_bound(bytes.data());
    const bool holds = found != blocks_.end() && (bytes.data() - found->first) + bytes.size() <= found->second.length;
    return holds ? found : blocks_.end();
  }

  std::size_t first_gap(std::size_t wanted) const {
    std::size_t free = 0;
    for (const auto& [offset, length] : taken_) {
      if (free + wanted <= offset) break;
      free = offset + length;
    }
    return free;
  }

  void release(void* start, std::size_t offset, std::size_t length) {
    if (!origin_.forked()) {  // In a child, the pages are still the parent's.
      const bool zeroed = fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
                                    static_cast<off_t>(length)) == 0;
      const std::lock_guard lock(mutex_);
      // The place of a block that was withdrawn is never used again, since a peer may wake and write there.
      if (blocks_.erase(static_cast<std::byte*>(start)) == 1 && zeroed) taken_.erase(offset);
    }
    munmap(start, length);
  }

  Origin origin_;
  std::mutex mutex_;
  Descriptor file_;
  std::size_t size_ = 0;
  std::map<std::size_t, std::size_t> taken_;  // Lengths, by offset.
  Blocks blocks_;
};

}  // namespace

std::shared_ptr<void> allocate(std::size_t bytes) {
  return bytes == 0 ? nullptr : Heap::of_this_process().allocate(bytes);
}

std::optional<Place> find(ConstBytes bytes) { return Heap::of_this_process().find(bytes); }

std::pair<std::size_t, std::size_t> whole_pages(std::size_t offset, std::size_t length) {
  const std::size_t page = getpagesize();
  const std::size_t start = std::min(round_up(offset, page) - offset, length);
  return {start, start + (length - start) / page * page};
}

void withdraw(Bytes bytes) {
  const auto [start, end] = whole_pages(reinterpret_cast<std::uintptr_t>(bytes.data()), bytes.size());
  if (start == end) return;
  Heap::of_this_process().forget(bytes);
  constexpr int in_place = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  if (mmap(bytes.data() + start, end - start, PROT_READ | PROT_WRITE, in_place, -1, 0) == MAP_FAILED) {
    throw_errno("take allocated memory back from the other ranks");
  }
}

Descriptor file() { return Heap::of_this_process().file(); }

}  // namespace colligo::host::heap
