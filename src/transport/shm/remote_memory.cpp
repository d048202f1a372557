#include "transport/shm/remote_memory.hpp"

#include <sys/random.h>
#include <sys/uio.h>
#include <unistd.h>

#include "util/descriptor.hpp"

namespace colligo::shm {
namespace {

bool read_process(std::int64_t pid, std::uint64_t address, Bytes to) {
  const iovec local{to.data(), to.size()};
  const iovec remote{reinterpret_cast<void*>(address), to.size()};
  return process_vm_readv(static_cast<pid_t>(pid), &local, 1, &remote, 1, 0) == std::ssize(to);
}

}  // namespace

bool RemoteBuffer::is_exposed() const {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  std::uint64_t found = 0;
  return read_process(pid, key_address, std::as_writable_bytes(std::span(&found, 1))) &&
         (found ^ inverted_key) == UINT64_MAX;
}

bool RemoteBuffer::read(std::size_t at, Bytes to) const { return read_process(pid, address + at, to); }

RemoteBuffer Exposure::begin(const void* buffer) {
  std::uint64_t key = 0;
  while (key == 0) checked(getrandom(&key, sizeof key, 0), "get random bits");
  key_.store(key, std::memory_order_relaxed);
  return {getpid(), reinterpret_cast<std::uintptr_t>(buffer), reinterpret_cast<std::uintptr_t>(&key_), ~key};
}

void Exposure::clear_key() {
  key_.store(0, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

}  // namespace colligo::shm
