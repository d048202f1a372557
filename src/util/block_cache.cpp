#include "util/block_cache.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <new>
#include <utility>

namespace colligo {
namespace {

/// One thread's free blocks, in one list for each power-of-two size. It has no destructor, so that it stays usable at
/// exit: static objects free their blocks after the main thread's thread_local objects have been destroyed.
struct BlockCache {
  struct Block {
    Block* next;
  };

  std::array<Block*, 65> lists;
  std::size_t room;  // How many more bytes it may keep.
  bool cleanup_registered;
};

constexpr std::size_t block_cache_capacity = 2 << 20;

constinit thread_local BlockCache block_cache{};

int size_class(std::size_t bytes) { return static_cast<int>(std::bit_width(std::max<std::size_t>(bytes, 64) - 1)); }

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
  const int index = size_class(bytes);
  if (BlockCache::Block*& list = cache.lists[index]; list != nullptr) {
    cache.room += std::size_t{1} << index;
    return std::exchange(list, list->next);
  }
  if (!cache.cleanup_registered) register_cache_cleanup();
  return ::operator new (std::size_t{1} << index);
}

void free_block(void* block, std::size_t bytes) noexcept {
  BlockCache& cache = block_cache;
  const int index = size_class(bytes);
  if (cache.room < std::size_t{1} << index) return ::operator delete(block);
  cache.room -= std::size_t{1} << index;
  cache.lists[index] = new (block) BlockCache::Block{cache.lists[index]};
}

}  // namespace colligo
