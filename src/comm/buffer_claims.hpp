// Which host memory the process's asynchronous calls are using, so that a call that would race with one is refused.
#pragma once

#include <atomic>
#include <colligo/call.hpp>
#include <list>

#include "comm/activation.hpp"
#include "util/block_cache.hpp"
#include "util/intrusive_list.hpp"
#include "util/process.hpp"

namespace colligo::comm {

/// One call's use of a range of host memory.
struct Access {
  /// `order` identifies the queue of a collective, and is null for a message.
  Access(const ConstBuffer& buffer, bool written, const void* order)
      : start(reinterpret_cast<std::uintptr_t>(buffer.data)),
        end(start + (buffer.device.type == DeviceType::cpu ? buffer.size_bytes() : 0)),
        queue(order),
        time(order != nullptr ? Activation::now() : 0),
        writes(written) {}

  /// Calls of one queue run in order, so they may share memory.
  bool races_with(const Access& other) const {
    return (writes || other.writes) && std::max(start, other.start) < std::min(end, other.end) &&
           (queue == nullptr || queue != other.queue);
  }

  std::uintptr_t start;
  std::uintptr_t end;
  const void* queue;
  std::uint64_t time;  ///< When a collective was made; see `Activation::now`.
  bool writes;
};

/// Registers an access from `acquire` until `release` or its destruction.
class BufferClaim {
 public:
  explicit BufferClaim(const Access& access) : access_(access) {}
  BufferClaim(const BufferClaim&) = delete;
  ~BufferClaim() { release(); }

  /// Returns false, and registers nothing, if the access races with a registered one.
  bool acquire();
  void release() {
    if (held_) release_held();
  }

  /// Whether any access is registered. If none is, a blocking call needs no `is_free`.
  static bool any() { return count_.load(std::memory_order_relaxed) > 0; }
  /// Whether a blocking call's `access` races with no registered one. If the caller is a callback, ignores the
  /// collectives that are queued behind its place, since they cannot start yet.
  static bool is_free(const Access& access);

  /// Why a call is refused.
  static constexpr const char* refusal =
      "a buffer overlaps that of another call in flight, and one of the two writes to it; wait for that call first";

 private:
  class Registry;

  void release_held();

  // Written under the registry's lock. Relaxed: a call that does not see another's claim was not made after it.
  static inline std::atomic<std::size_t> count_ = 0;

  Access access_;
  ForkGuard fork_guard_;
  bool held_ = false;
  bool sorted_ = false;
  ListLink<BufferClaim> link_{this};
};

/// The claims of one collective, or of a coalesced list.
class CallClaims {
 public:
  /// As `BufferClaim::acquire`, for each buffer that `rank` uses in `call`. After a failure, none is registered.
  bool acquire(const Call& call, int rank, const void* queue);
  bool acquire(const Access& access);
  void release() { claims_.clear(); }

  static bool are_free(const Call& call, int rank, const void* queue);

 private:
  std::list<BufferClaim, BlockAllocator<BufferClaim>> claims_;
};

}  // namespace colligo::comm
