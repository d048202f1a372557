#include "transport/shm/heap.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

#include <bit>
#include <map>
#include <mutex>

#include "transport/shm/segment.hpp"

namespace colligo::shm::heap {
namespace {

constexpr int usable = PROT_READ | PROT_WRITE;
constexpr int privately_in_place = MAP_PRIVATE | MAP_NORESERVE | MAP_FIXED;

class Heap {
 public:
  static Heap& of_this_process() {
    // Never destroyed, since arrays may outlive all else. A forked child starts a heap of its own.
    static Heap* heap = new Heap;
    [[maybe_unused]] static const int watching = pthread_atfork(
        [] { heap->mutex_.lock(); }, [] { heap->mutex_.unlock(); }, [] { heap = heap->leave_to_parent(); });
    return *heap;
  }

  std::shared_ptr<void> allocate(std::size_t bytes) {
    const auto owner = std::make_shared<Owner>(*this);
    const std::size_t length = round_up(bytes, getpagesize());
    const std::lock_guard lock(mutex_);
    if (!file_) file_ = create_memory(0);
    const std::size_t offset = first_gap(length);
    // Grow the file by doubling, because every peer has to map it again each time it grows.
    if (offset + length > size_) size_ = grow_memory(file_, offset + length, std::bit_ceil(offset + length));
    void* start = mmap(nullptr, length, usable, MAP_SHARED, file_.get(), static_cast<off_t>(offset));
    if (start == MAP_FAILED) throw_errno("map shared memory");
    owner->memory = {static_cast<std::byte*>(start), length};
    taken_[offset] = length;
    blocks_[owner->memory.data()] = {owner, offset, length};
    return {owner, start};
  }

  std::optional<Place> find(ConstBytes bytes) {
    const std::lock_guard lock(mutex_);
    const auto found = holder_of(bytes.data());
    if (found == blocks_.end() || !found->second.withdrawn.empty()) return std::nullopt;
    const std::size_t within = bytes.data() - found->first;
    if (within + bytes.size() > found->second.length) return std::nullopt;
    return Place{found->second.owner.lock(), found->second.offset + within, size_};
  }

  void withdraw(Bytes pages) {
    const std::lock_guard lock(mutex_);
    auto& [start, block] = *holder_of(pages.data());
    block.withdrawn[pages.data() - start] = pages.size();
    if (mmap(pages.data(), pages.size(), usable, privately_in_place | MAP_ANONYMOUS, -1, 0) == MAP_FAILED) {
      throw_errno("take allocated memory back from the other ranks");
    }
    discard(block.offset + (pages.data() - start), pages.size());
  }

  Descriptor file() {
    const std::lock_guard lock(mutex_);
    return Descriptor(checked(fcntl(file_.get(), F_DUPFD_CLOEXEC, 0), "share allocated memory"));
  }

 private:
  struct Owner {
    explicit Owner(Heap& from) : heap(from) {}
    Owner(const Owner&) = delete;
    ~Owner() { heap.release(memory); }

    Heap& heap;
    Bytes memory;
  };

  struct Block {
    std::weak_ptr<void> owner;
    std::size_t offset = 0;
    std::size_t length = 0;
    std::map<std::size_t, std::size_t> withdrawn{};  // Lengths, by their start within the block.
  };
  using Blocks = std::map<std::byte*, Block, std::greater<>>;  // By address, downwards.

  Blocks::iterator holder_of(const std::byte* address) {
    const auto found = blocks_.lower_bound(address);
    return found != blocks_.end() && address < found->first + found->second.length ? found : blocks_.end();
  }

  std::size_t first_gap(std::size_t wanted) const {
    std::size_t free = 0;
    for (const auto& [offset, length] : taken_) {
      if (free + wanted <= offset) break;
      free = offset + length;
    }
    return free;
  }

  bool discard(std::size_t offset, std::size_t length) const {
    constexpr int punch = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    return fallocate(file_.get(), punch, static_cast<off_t>(offset), static_cast<off_t>(length)) == 0;
  }

  void release(Bytes memory) {
    std::unique_lock lock(mutex_);
    const auto node = blocks_.extract(memory.data());
    lock.unlock();
    munmap(memory.data(), memory.size());
    // The file range of a withdrawn block is never reused, since a stopped peer may resume and write there.
    if (node && discard(node.mapped().offset, memory.size()) && node.mapped().withdrawn.empty()) {
      lock.lock();
      taken_.erase(node.mapped().offset);
    }
  }

  /// Runs in the child after a fork. Remaps the inherited blocks as private, so that the child's writes and frees do
  /// not affect the parent, and returns a new, empty heap.
  Heap* leave_to_parent() {
    for (auto& [start, block] : blocks_) {
      block.withdrawn[block.length] = 0;
      std::size_t at = 0;
      for (const auto& [gap, length] : block.withdrawn) {
        const auto offset = static_cast<off_t>(block.offset + at);
        if (at < gap) (void)mmap(start + at, gap - at, usable, privately_in_place, file_.get(), offset);
        at = std::max(at, gap + length);
      }
    }
    blocks_.clear();
    file_ = {};
    mutex_.unlock();
    return new Heap;
  }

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
  if (start < end) Heap::of_this_process().withdraw(bytes.subspan(start, end - start));
}

Descriptor file() { return Heap::of_this_process().file(); }

}  // namespace colligo::shm::heap
