#include "util/block_cache.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <new>
#include <utility>

namespace colligo {
namespace {

/// Rounds a size up to its class. The smallest is 64 bytes. Above that there are four for each power of two, so
/// rounding adds at most a quarter.
struct SizeClass {
  explicit SizeClass(std::size_t wanted) {
    const std::size_t last_byte = std::max<std::size_t>(wanted, 64) - 1;
    const std::size_t shift = std::bit_width(last_byte) - 3;
    const std::size_t leading_bits = last_byte >> shift;  // From 4 to 7.
    index = 4 * shift + leading_bits - 4;
    bytes = (leading_bits + 1) << shift;
  }

  static constexpr std::size_t count = 256;

  std::size_t index;
  std::size_t bytes;
};

/// One thread's free blocks, in one list for each size class. It has no destructor, so that it stays usable at
/// exit: static objects free their blocks after the main thread's thread_local objects have been destroyed.
struct BlockCache {
  struct Block {
    Block* next;
  };

  std::array<Block*, SizeClass::count> lists;
  std::size_t room;  // How many more bytes it may keep.
  bool cleanup_registered;
};

constexpr std::size_t block_cache_capacity = 2 << 20;

constinit thread_local BlockCache block_cache{};

/// Lets this thread's cache keep blocks until the thread ends.
[[gnu::noinline]] void register_cache_cleanup() {
  struct ThreadExitCleanup {
    ~ThreadExitCleanup() {
      block_cache.room = 0;
      for (BlockCache::Block*& list : block_cache.lists) {
        while (list != nullptr) ::operator delete(std::exchange(list, list->next));
      }
    }
  };
  static thread_local const ThreadExitCleanup cleanup;
  block_cache.cleanup_registered = true;
  block_cache.room = block_cache_capacity;
}

}  // namespace

void* allocate_block(std::size_t bytes) {
  BlockCache& cache = block_cache;
  const SizeClass size(bytes);
  if (BlockCache::Block*& list = cache.lists[size.index]; list != nullptr) {
    cache.room += size.bytes;
    return std::exchange(list, list->next);
  }
  if (!cache.cleanup_registered) register_cache_cleanup();
  return ::operator new(size.bytes);
}

void free_block(void* block, std::size_t bytes) noexcept {
  BlockCache& cache = block_cache;
  const SizeClass size(bytes);
  if (cache.room < size.bytes) return ::operator delete(block);
  cache.room -= size.bytes;
  cache.lists[size.index] = new (block) BlockCache::Block{cache.lists[size.index]};
}

}  // namespace colligo
