#include "device/pinned_block.hpp"

#include <map>
#include <mutex>

namespace colligo::device {

struct PinnedBlock::Pool {
  std::mutex mutex;
  std::multimap<Key, std::byte*> unused;
};

PinnedBlock::Pool& PinnedBlock::pool() {
  static auto* const one = new Pool;  // Never destroyed: groups may outlive static objects.
  return *one;
}

PinnedBlock::PinnedBlock(Driver& driver, int index, std::size_t bytes) : key_(&driver, index, bytes) {
  std::unique_lock lock(pool().mutex);
  const auto unused = pool().unused.extract(key_);
  lock.unlock();
  data_ = unused ? unused.mapped() : driver.pin(index, bytes);
}

PinnedBlock::~PinnedBlock() {
  if (data_ == nullptr) return;
  const std::lock_guard lock(pool().mutex);
  pool().unused.emplace(key_, data_);
}

}  // namespace colligo::device
