// Reads another process's memory with one copy, by Linux's cross-memory attach (CMA).
#pragma once

#include <atomic>
#include <cstdint>

#include "util/bytes.hpp"

namespace colligo::shm {

/// Tells a process on the same host where to read a buffer.
struct RemoteBuffer {
  /// Whether `pid` is the buffer's process, which lets this one read its memory and has not ended the exposure. If so,
  /// all that this thread has read from the buffer is valid. Yama, seccomp and PID namespaces can each make this false.
  bool is_exposed() const;
  /// Fills `to` from byte `at` of the buffer, and returns whether the kernel allowed that. Only a later `is_exposed`
  /// shows that the bytes are the right ones.
  bool read(std::size_t at, Bytes to) const;

  std::int64_t pid;
  std::uint64_t address;
  std::uint64_t key_address;  ///< Where the owner keeps a random key during the exposure.
  /// The key, inverted. In a PID namespace `pid` may be the reader itself, which must not find its own copy of the key.
  std::uint64_t inverted_key;
};

/// The owner's side of a `RemoteBuffer`. It grants no right: it lets a reader check that it has read the right process
/// at the right time. It must not move between `begin` and `end`.
class Exposure {
 public:
  RemoteBuffer begin(const void* buffer);
  /// Call before the buffer may change. Does nothing without a `begin`.
  void end() {
    if (is_active()) clear_key();
  }
  bool is_active() const { return key_.load(std::memory_order_relaxed) != 0; }

 private:
  void clear_key();

  std::atomic<std::uint64_t> key_ = 0;  // The fence in `clear_key` pairs with the one in `is_exposed`.
};

}  // namespace colligo::shm
