// The tables that turn the integers which programs hold into objects.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <mutex>
#include <new>
#include <utility>

namespace colligo::mpi {

/// Whether threads may call MPI at the same time. Only MPI_Init writes it.
inline bool concurrent_calls = true;

/// Locks a mutex that only the program's calls share, if they can be concurrent.
inline std::unique_lock<std::mutex> lock_if_concurrent(std::mutex& mutex) {
  return concurrent_calls ? std::unique_lock(mutex) : std::unique_lock<std::mutex>();
}

/// The objects of one kind that a program has created. `Pointer` is the smart pointer that holds each.
///
/// A handle has the bits of `null`, which give its kind, both top bits, and an index. Slots never move, so `find` takes
/// no lock. A table is never destroyed, since a program may call MPI from the destructor of a static object.
template <class Pointer, int null>
class HandleTable {
 public:
  int add(Pointer object) {
    const auto lock = lock_if_concurrent(mutex_);
    const std::uint32_t index = free_count_ > 0 ? slot(--free_count_).free_index : grow();
    slot(index).object = std::move(object);
    return std::bit_cast<int>(prefix | index);
  }

  /// Null if `handle` is not one of this table's, or has been removed.
  const Pointer* find(int handle) const {
    const std::uint32_t index = std::bit_cast<std::uint32_t>(handle) ^ prefix;
    if (index >= end || chunks_[index / chunk_size] == nullptr) return nullptr;
    return slot(index).object ? &slot(index).object : nullptr;
  }

  /// Returns the object, so that it is destroyed outside the lock.
  Pointer remove(int handle) {
    const std::uint32_t index = std::bit_cast<std::uint32_t>(handle) ^ prefix;
    const auto lock = lock_if_concurrent(mutex_);
    slot(free_count_++).free_index = index;
    return std::move(slot(index).object);
  }

  /// Calls `visit` with each object, under the lock.
  template <class Visit>
  void for_each(Visit visit) {
    const auto lock = lock_if_concurrent(mutex_);
    for (std::uint32_t index = 0; index < size_; ++index) {
      if (slot(index).object) visit(slot(index).object);
    }
  }

 private:
  static constexpr std::uint32_t prefix = 0xc0000000 | null;
  static constexpr std::uint32_t end = 1 << 26;
  static constexpr std::uint32_t chunk_size = 1 << 11;

  struct Slot {
    Pointer object;
    std::uint32_t free_index = 0;  // Those of the first `free_count_` slots are a stack of the unused indices.
  };

  Slot& slot(std::uint32_t index) const { return chunks_[index / chunk_size][index % chunk_size]; }

  [[gnu::noinline]] std::uint32_t grow() {
    if (size_ == end) throw std::bad_alloc();
    if (size_ % chunk_size == 0) chunks_[size_ / chunk_size] = new Slot[chunk_size];
    return size_++;
  }

  std::mutex mutex_;
  std::uint32_t size_ = 0;
  std::uint32_t free_count_ = 0;
  std::array<Slot*, end / chunk_size> chunks_{};
};

}  // namespace colligo::mpi
