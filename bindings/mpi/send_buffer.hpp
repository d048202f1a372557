// The buffer that a program attaches for MPI_Bsend.
#pragma once

#include <colligo/work.hpp>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "abi.hpp"

namespace colligo::mpi {

class Request;

/// Thread-safe. The messages are copied to the heap, and the program's memory only limits their total size.
class SendBuffer {
 public:
  void attach(void* address, MPI_Count size);
  bool is_attached();
  /// Waits for the messages, and returns what was attached.
  std::pair<void*, MPI_Count> detach();

  /// Starts `send`, which copies its `bytes`, and keeps it until it has ended. Throws if there is no room.
  void add(std::shared_ptr<Request> send, std::size_t bytes);
  /// The sends that have not ended.
  std::vector<Work> sends();

 private:
  struct Entry {
    std::shared_ptr<Request> send;
    std::size_t bytes;
  };

  std::mutex mutex_;
  bool is_attached_ = false;
  void* address_ = nullptr;
  MPI_Count size_ = 0;
  std::size_t used_ = 0;
  std::list<Entry> entries_;
};

/// The buffer of MPI_Buffer_attach, which serves the communicators that have none of their own.
SendBuffer& process_send_buffer();

}  // namespace colligo::mpi
