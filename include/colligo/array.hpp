#pragma once

#include <cstddef>
#include <memory>
#include <utility>

namespace colligo {

/// Elements from `Group::allocate`. A handle: copies refer to the same memory, which is freed when the last one goes.
template <class T>
class Array {
 public:
  Array() = default;

  T* data() const { return static_cast<T*>(memory_.get()); }
  std::size_t size() const { return memory_ ? size_ : 0; }
  T* begin() const { return data(); }
  T* end() const { return data() + size(); }
  T& operator[](std::size_t index) const { return data()[index]; }

 private:
  friend class Group;
  Array(std::shared_ptr<void> memory, std::size_t size) : memory_(std::move(memory)), size_(size) {}

  std::shared_ptr<void> memory_;
  std::size_t size_ = 0;
};

}  // namespace colligo
