// Tensors in memory from `Group::allocate`.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/StorageImpl.h>
#include <pthread.h>

#include <algorithm>
#include <colligo/group.hpp>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>

#include "work_queue.hpp"

namespace colligo::adapter {

/// A caching allocator. There is one per process, because its memory serves every group, and a tensor may outlive them.
///
/// FSDP2 allocates its buffers anew at every step, and each fresh page costs a fault here and on every peer. So freed
/// blocks are kept for reuse, as long as used and kept bytes together stay within twice the peak of used bytes.
class SharedAllocator final : public c10::Allocator {
 public:
  static SharedAllocator& instance() {
    static auto* allocator = [] {  // Never destroyed, because storages point to it.
      // A forked child starts a new pool, because the blocks that it inherits are ordinary memory.
      pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
      pool = new Pool;
      return new SharedAllocator;
    }();
    return *allocator;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes == 0) return {};
    Block block = pool->take(bytes);
    return lend(block.size() > 0 ? std::move(block) : pool->add(fresh(bytes)), pool);
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }

  /// Moves `storage`, and so all its views, into a new block that bypasses the pool. Skips a storage that cannot be
  /// resized, because something else, such as a NumPy array, points into it.
  void adopt(c10::StorageImpl& storage) {
    if (storage.allocator() == this || !storage.resizable() || storage.nbytes() == 0) return;
    c10::DataPtr data = lend(fresh(storage.nbytes()), nullptr);
    std::memcpy(data.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_allocator(this);
  }

  /// Frees the kept blocks, and keeps no more until the next allocation.
  void release() { pool->release(); }

 private:
  using Block = Array<std::byte>;

  class Pool {
   public:
    /// Removes and returns the smallest kept block that fits and wastes at most half of `bytes`, or an empty block.
    Block take(std::size_t bytes) {
      const std::lock_guard lock(mutex_);
      const auto best = by_size_.lower_bound({bytes, 0});
      if (best == by_size_.end() || best->first - bytes > bytes / 2) return {};
      Block block = remove(kept_.find(best->second));
      count_as_used(block);
      return block;
    }

    Block add(Block block) {
      const std::lock_guard lock(mutex_);
      held_ += block.size();
      count_as_used(block);
      trim();
      return block;
    }

    void keep(Block block) {
      const std::lock_guard lock(mutex_);
      used_ -= block.size();
      by_size_.emplace(block.size(), --age_);
      kept_.emplace(age_, std::move(block));
      trim();
    }

    void release() {
      const std::lock_guard lock(mutex_);
      most_used_ = 0;
      trim();
    }

   private:
    void count_as_used(const Block& block) {
      used_ += block.size();
      most_used_ = std::max(most_used_, used_);
    }

    void trim() {
      while (held_ > 2 * most_used_ && !kept_.empty()) held_ -= remove(std::prev(kept_.end())).size();
    }

    Block remove(std::map<std::uint64_t, Block>::iterator kept) {
      by_size_.erase({kept->second.size(), kept->first});
      return std::move(kept_.extract(kept).mapped());
    }

    std::mutex mutex_;
    /// By age: most recently freed first, since the CPU's caches may still hold that block.
    std::map<std::uint64_t, Block> kept_;
    std::set<std::pair<std::size_t, std::uint64_t>> by_size_;  ///< The size and age of each kept block.
    std::uint64_t age_ = UINT64_MAX;                           ///< Of the block that was freed last.
    std::size_t held_ = 0;                                     ///< Bytes that are used or kept.
    std::size_t used_ = 0;
    std::size_t most_used_ = 0;
  };

  struct Lease {
    Block block;
    Pool* lender;
  };

  static Block fresh(std::size_t bytes) {
    const auto queues = WorkQueue::all();
    if (queues.empty()) throw backend_error("colligo: allocate: this process is in no group");
    Block block;
    raise_if(failure_of([&] { block = queues.front()->group().allocate<std::byte>(bytes); }));
    return block;
  }

  static c10::DataPtr lend(Block block, Pool* lender) {
    const auto end = [](void* context) {
      const std::unique_ptr<Lease> loan(static_cast<Lease*>(context));
      if (loan->lender == pool) pool->keep(std::move(loan->block));
    };
    void* const data = block.data();
    return {data, new Lease{std::move(block), lender}, end, c10::kCPU};
  }

  static inline Pool* pool = nullptr;
};

}  // namespace colligo::adapter
