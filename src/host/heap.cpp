#include "host/heap.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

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
    std::unique_lock lock(mutex_);
    if (!file_) file_ = create_memory(0);
    const std::size_t offset = first_gap(length);
    if (offset + length > size_) {
      checked(ftruncate(file_.get(), static_cast<off_t>(offset + length)), "size shared memory");
      size_ = offset + length;
    }
    void* start = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), static_cast<off_t>(offset));
    if (start == MAP_FAILED) throw_errno("map shared memory");
    lengths_[offset] = length;
    blocks_[static_cast<std::byte*>(start)] = {offset, length};
    lock.unlock();
    return {start, [this, offset, length](void* mapped) { release(mapped, {offset, length}); }};
  }

  std::optional<std::size_t> find(ConstBytes bytes) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.lower_bound(bytes.data());
    if (found == blocks_.end()) return std::nullopt;
    const std::size_t within = bytes.data() - found->first;
    if (within + bytes.size() > found->second.length) return std::nullopt;
    return found->second.offset + within;
  }

  Descriptor file() {
    const std::lock_guard lock(mutex_);
    return Descriptor(checked(fcntl(file_.get(), F_DUPFD_CLOEXEC, 0), "share allocated memory"));
  }

 private:
  struct Block {
    std::size_t offset;
    std::size_t length;
  };

  std::size_t first_gap(std::size_t wanted) const {
    std::size_t free = 0;
    for (const auto& [offset, length] : lengths_) {
      if (free + wanted <= offset) break;
      free = offset + length;
    }
    return free;
  }

  void release(void* start, Block block) {
    if (!origin_.forked()) {  // The pages are the parent's.
      madvise(start, block.length, MADV_REMOVE);
      const std::lock_guard lock(mutex_);
      lengths_.erase(block.offset);
      blocks_.erase(static_cast<std::byte*>(start));
    }
    munmap(start, block.length);
  }

  Origin origin_;
  std::mutex mutex_;
  Descriptor file_;
  std::size_t size_ = 0;
  std::map<std::size_t, std::size_t> lengths_;                // By offset.
  std::map<const std::byte*, Block, std::greater<>> blocks_;  // By address, downwards.
};

}  // namespace

std::shared_ptr<void> allocate(std::size_t bytes) {
  return bytes == 0 ? nullptr : Heap::of_this_process().allocate(bytes);
}

std::optional<std::size_t> find(ConstBytes bytes) { return Heap::of_this_process().find(bytes); }

Descriptor file() { return Heap::of_this_process().file(); }

}  // namespace colligo::host::heap
