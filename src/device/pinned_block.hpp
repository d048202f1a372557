#pragma once

#include <cstddef>
#include <tuple>

#include "device/driver.hpp"

namespace colligo::device {

/// Pinned host memory from a pool of the process. The pool never frees any, as that would wait for every stream.
class PinnedBlock {
 public:
  PinnedBlock(Driver& driver, int index, std::size_t bytes);
  ~PinnedBlock();
  PinnedBlock(const PinnedBlock&) = delete;

  std::byte* data() const { return data_; }

  /// Keeps the block out of the pool, because a copy that does not end may still use it.
  void abandon() { data_ = nullptr; }

 private:
  struct Pool;
  using Key = std::tuple<Driver*, int, std::size_t>;

  static Pool& pool();

  Key key_;
  std::byte* data_ = nullptr;
};

}  // namespace colligo::device
