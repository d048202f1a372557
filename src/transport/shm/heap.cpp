#include "transport/shm/heap.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

#include <bit>
#include <cerrno>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "transport/shm/segment.hpp"

namespace colligo::shm::heap {
namespace {

constexpr int usable = PROT_READ | PROT_WRITE;
constexpr int privately_in_place = MAP_PRIVATE | MAP_NORESERVE | MAP_FIXED;

/// Hands out ranges of a file that has no end, by best fit. Each step takes logarithmic time.
class FreeRanges {
 public:
  FreeRanges() { insert(0, SIZE_MAX); }

  /// The offset of a free range of `length` bytes.
  std::size_t find(std::size_t length) const { return by_length_.lower_bound({length, 0})->second; }

  /// Takes the range that `find` returned.
  void take(std::size_t offset, std::size_t length) {
    const std::size_t whole = erase(by_offset_.find(offset));
    if (whole > length) insert(offset + length, whole - length);
  }

  /// Frees a range, and merges it with free neighbours.
  void give_back(std::size_t offset, std::size_t length) {
    if (const auto next = by_offset_.find(offset + length); next != by_offset_.end()) length += erase(next);
    if (auto before = by_offset_.lower_bound(offset); before != by_offset_.begin()) {
      --before;
      if (before->first + before->second == offset) {
        offset = before->first;
        length += erase(before);
      }
    }
    insert(offset, length);
  }

 private:
  using Lengths = std::map<std::size_t, std::size_t>;

  void insert(std::size_t offset, std::size_t length) {
    by_offset_.emplace(offset, length);
    by_length_.emplace(length, offset);
  }

  /// Returns the range's length.
  std::size_t erase(Lengths::iterator range) {
    const auto [offset, length] = *range;
    by_length_.erase({length, offset});
    by_offset_.erase(range);
    return length;
  }

  Lengths by_offset_;
  std::set<std::pair<std::size_t, std::size_t>> by_length_;
};

class Heap {
 public:
  static Heap& of_this_process() {
    // Never destroyed, since arrays may outlive all else. A forked child starts a heap of its own.
    static Heap* heap = new Heap;
    [[maybe_unused]] static const int watching = pthread_atfork(
        [] { heap->take_snapshot(); }, [] { heap->drop_snapshot(); }, [] { heap = heap->leave_to_parent(); });
    return *heap;
  }

  std::shared_ptr<void> allocate(std::size_t bytes) {
    const auto owner = std::make_shared<Owner>(*this);
    const std::size_t length = round_up(bytes, getpagesize());
    const std::lock_guard lock(mutex_);
    if (!file_) file_ = create_memory(0);
    const std::size_t offset = free_.find(length);
    // Grow the file by doubling, because every peer has to map it again each time it grows.
    if (offset + length > size_) size_ = grow_memory(file_, offset + length, std::bit_ceil(offset + length));
    void* start = mmap(nullptr, length, usable, MAP_SHARED, file_.get(), static_cast<off_t>(offset));
    if (start == MAP_FAILED) throw_errno("map shared memory");
    owner->memory = {static_cast<std::byte*>(start), length};
    free_.take(offset, length);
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
    return Descriptor(checked(fcntl(file_.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1), "share allocated memory"));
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
      free_.give_back(node.mapped().offset, memory.size());
    }
  }

  /// Runs before a fork, and keeps the heap locked until its end. Copies the file to private memory, which the child
  /// inherits. A private mapping of the file would not do: it shows the parent's later writes to pages that the child
  /// has not written. `vfork` and `posix_spawn` do not come here.
  void take_snapshot() {
    mutex_.lock();
    std::size_t end = 0;
    for (const auto& [start, block] : blocks_) end = std::max(end, block.offset + block.length);
    if (end == 0) return;
    void* const copy = mmap(nullptr, end, usable, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (copy == MAP_FAILED) return;
    snapshot_ = {static_cast<std::byte*>(copy), end};
    // Skip the holes, so that pages which were never touched take no memory.
    for (off_t at = 0; (at = lseek(file_.get(), at, SEEK_DATA)) >= 0 && std::cmp_less(at, end);) {
      const Bytes data = window(snapshot_, at, lseek(file_.get(), at, SEEK_HOLE) - at);
      const ssize_t copied = pread(file_.get(), data.data(), data.size(), at);
      if (copied < 0 && errno != EINTR) return unmap_snapshot();
      at += std::max<ssize_t>(copied, 0);
    }
  }

  void unmap_snapshot() {
    if (!snapshot_.empty()) munmap(snapshot_.data(), snapshot_.size());
    snapshot_ = {};
  }

  void drop_snapshot() {
    unmap_snapshot();
    mutex_.unlock();
  }

  /// Replaces shared `pages` with the snapshot's from `offset` on. If that fails, they become inaccessible: a fork
  /// handler cannot report an error, and the child must not read wrong data.
  void replace_with_snapshot(Bytes pages, std::size_t offset) const {
    const auto move = [&] {
      return mremap(&snapshot_[offset], pages.size(), pages.size(), MREMAP_MAYMOVE | MREMAP_FIXED, pages.data());
    };
    if (snapshot_.empty() || move() == MAP_FAILED) mprotect(pages.data(), pages.size(), PROT_NONE);
  }

  /// Runs in the child after a fork. Makes the inherited blocks ordinary memory, and returns a new, empty heap.
  Heap* leave_to_parent() {
    for (auto& [start, block] : blocks_) {
      block.withdrawn[block.length] = 0;
      std::size_t at = 0;
      for (const auto& [gap, length] : block.withdrawn) {
        if (at < gap) replace_with_snapshot({start + at, gap - at}, block.offset + at);
        at = std::max(at, gap + length);
      }
    }
    blocks_.clear();
    file_ = {};
    drop_snapshot();
    return new Heap;
  }

  std::mutex mutex_;
  Descriptor file_;
  std::size_t size_ = 0;
  FreeRanges free_;
  Blocks blocks_;
  Bytes snapshot_;  // During a fork: a private copy of the file. Empty if there is no block, or no memory for it.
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
