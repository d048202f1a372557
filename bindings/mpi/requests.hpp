// Requests: the non-blocking and persistent operations that a program holds.
#pragma once

#include <colligo/work.hpp>
#include <memory>
#include <optional>

#include "communicators.hpp"
#include "status.hpp"

namespace colligo::mpi {

class Request {
 public:
  explicit Request(Communicator& its_comm) : comm(its_comm.share()) {}
  virtual ~Request() = default;

  /// Begins the operation. A persistent one begins again after each `finish`.
  virtual void start() = 0;
  /// Makes progress, and returns a call that must complete before this can. Null if there is none.
  virtual const Work* pending() = 0;
  virtual bool test() { return pending() == nullptr; }
  /// Waits until it is complete, delivers its data, and describes that in `status`. Throws its error.
  virtual void finish(MPI_Status& status) = 0;
  virtual void cancel() {}
  /// Whether the data reaches the program only in `finish`.
  virtual bool unpacks_in_finish() const { return false; }

  const std::shared_ptr<Communicator> comm;
  bool is_persistent = false;
  bool is_active = false;
  /// What `finish` gave. MPI_Request_get_status finishes a request, and leaves it for a wait.
  bool is_finished = false;
  MPI_Status status = empty_status;
  std::unique_ptr<MpiError> error;
};

/// Keeps freed blocks of one size for reuse, unless threads may call MPI at the same time. A program that posts dozens
/// of requests at once outruns the cache of the system's allocator.
class FreeList {
 public:
  void* take(std::size_t bytes) { return !concurrent_calls && count_ > 0 ? blocks_[--count_] : ::operator new(bytes); }
  void give(void* block) {
    if (concurrent_calls || count_ == blocks_.size()) return ::operator delete(block);
    blocks_[count_++] = block;
  }

 private:
  std::size_t count_ = 0;
  std::array<void*, 256> blocks_{};
};

/// A request for an `Operation`, which has `start`, `pending` and `finish`, and perhaps the last two methods.
/// Operations have no virtual methods themselves, since blocking calls run them on the stack.
template <class Operation>
class RequestFor final : public Request {
 public:
  template <class... Arguments>
  explicit RequestFor(Communicator& its_comm, Arguments&&... arguments)
      : Request(its_comm), operation(std::forward<Arguments>(arguments)...) {}

  static void* operator new(std::size_t bytes) { return spares.take(bytes); }
  static void operator delete(void* block) { spares.give(block); }

  void start() override { operation.start(); }
  const Work* pending() override { return operation.pending(); }
  void finish(MPI_Status& result) override { operation.finish(result); }
  void cancel() override {
    if constexpr (requires { operation.cancel(); }) operation.cancel();
  }
  bool unpacks_in_finish() const override {
    if constexpr (requires { operation.unpacks_in_finish(); }) return operation.unpacks_in_finish();
    return false;
  }

  Operation operation;

 private:
  static inline FreeList spares;
};

template <class Operation, class... Arguments>
auto make_request(Communicator& comm, Arguments&&... arguments) {
  return std::make_unique<RequestFor<Operation>>(comm, std::forward<Arguments>(arguments)...);
}

/// The handle of every send that was complete at once. It needs no object.
inline constexpr MPI_Request completed_request = 0x6c000001;

/// These give a request to the program: one that has been started, one to start now, and a persistent one.
MPI_Request add_active_request(std::unique_ptr<Request> request);
inline MPI_Request start_request(std::unique_ptr<Request> request) {
  request->start();
  return add_active_request(std::move(request));
}
MPI_Request add_persistent_request(std::unique_ptr<Request> request);

/// For a test or probe, which programs call in a loop: gives other ranks the core now and then if nothing is `found`.
/// Returns `found` as a flag.
int note_poll(bool found);

}  // namespace colligo::mpi
