// An allocator for short-lived per-message objects. Each thread caches the blocks that it frees and reuses them, so a
// steady flow of messages never calls the system's allocator.
#pragma once

#include <cstddef>
#include <functional>
#include <unordered_map>

namespace colligo {

void* allocate_block(std::size_t bytes);
/// Any thread may free a block. `bytes` must be the size that was passed to `allocate_block`.
void free_block(void* block, std::size_t bytes) noexcept;

template <class T>
struct BlockAllocator {
  using value_type = T;

  BlockAllocator() = default;
  template <class Other>
  BlockAllocator(const BlockAllocator<Other>&) {}

  // NOLINTBEGIN(bugprone-sizeof-expression): T may be a pointer.
  T* allocate(std::size_t count) { return static_cast<T*>(allocate_block(count * sizeof(T))); }
  void deallocate(T* block, std::size_t count) { free_block(static_cast<void*>(block), count * sizeof(T)); }
  // NOLINTEND(bugprone-sizeof-expression)
  bool operator==(const BlockAllocator&) const = default;
};

template <class Key, class Value, class Hash = std::hash<Key>>
using BlockMap = std::unordered_map<Key, Value, Hash, std::equal_to<>, BlockAllocator<std::pair<const Key, Value>>>;

}  // namespace colligo
