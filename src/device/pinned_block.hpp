#pragma once

#include <cstddef>
#include <tuple>

#include "device/driver.hpp"

namespace colligo::device {

/// Pinned host memory from a process-wide pool. The pool never frees a block, as that would wait for every stream.
class PinnedBlock {
 public:
  PinnedBlock(Driver& driver, int index, std::size_t bytes);
  ~PinnedBlock();
  PinnedBlock(const PinnedBlock&) = delete;

  std::byte* data() const { return data_; }

  /// Leaks the block instead of returning it to the pool. For when a stuck copy may still use it.
  void abandon() { data_ = nullptr; }

 private:
  struct Pool;
  using Key = std::tuple<Driver*, int, std::size_t>;

  static Pool& pool();

  Key key_;
  std::byte* data_ = nullptr;
};

}  // namespace colligo::device
