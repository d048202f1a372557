// The functions that NCCL, RCCL and oneCCL have in common. A plugin fills the table for each of them.
#pragma once

#include <colligo/error.hpp>
#include <cstddef>
#include <string>
#include <thread>

namespace colligo::device {

/// These values are the same in NCCL, RCCL and oneCCL.
enum class VendorType : int { int8, uint8, int32, uint32, int64, uint64, float16, float32, float64, bfloat16 };
enum class VendorOp : int { sum, product, max, min, avg };
inline constexpr int vendor_host_scalar = 1;
inline constexpr int vendor_in_progress = 7;  ///< The status of a non-blocking call that has not ended.

/// Describes this rank for creating a communicator.
struct VendorRank {
  int rank = 0;
  int size = 1;
  int local_rank = 0;  ///< Among the whole job's ranks on this host.
  int local_size = 1;
  bool job_on_one_host = true;
  bool under_mpiexec = false;  ///< Whether the innermost launcher is one that MPI can start under.
  int device = -1;             ///< Negative for host memory.
};

struct Vendor {
  using Comm = void*;
  using Stream = void*;
  using Type = VendorType;
  using Op = VendorOp;
  using Count = std::size_t;

  virtual ~Vendor() = default;

  /// The communicator to launch on and, if the library supports it, an idle parent from which it was split.
  ///
  /// The parent exists so that a stuck launch can be aborted. A launch may block on a lost peer, and NCCL forbids
  /// aborting a blocking communicator while a thread is launching on it. A non-blocking communicator may be aborted,
  /// but starts a thread for every launch. So `comm` is blocking, and shares its resources with `parent`, including the
  /// abort flag. Aborting `parent` then makes the launch return.
  struct Comms {
    Comm comm = nullptr;
    Comm parent = nullptr;
  };

  /// One rank creates the unique id with `make_id`, and all ranks pass it to `connect`. Both throw Error, and `connect`
  /// may block for ever if a rank is lost.
  virtual std::string make_id(const VendorRank& self) = 0;
  virtual Comms connect(const VendorRank& self, const std::string& id) = 0;

  /// The library's latest warning. It is one text for the whole process, and is never cleared.
  virtual std::string last_error() = 0;
  /// Describes `status`. Adds `last_error()` if that differs from `earlier_error`, its value before the failed call.
  virtual std::string explain(int status, const std::string& earlier_error) = 0;

  /// Throws Error unless a call on `comm` that returned `status` has succeeded. If the user has made communicators
  /// non-blocking (NCCL_COMM_BLOCKING=0), this first waits for the call.
  void check(int status, Comm comm, const std::string& earlier_error) {
    while (status == vendor_in_progress && comm != nullptr && async_error != nullptr) {
      if (const int failure = async_error(comm, &status)) status = failure;
      if (status == vendor_in_progress) std::this_thread::yield();
    }
    if (status != 0) throw Error(explain(status, earlier_error));
  }

  std::size_t id_bytes = 0;
  bool fuses_collectives = true;  ///< Whether collectives, and not only sends and receives, may be grouped.

  // The library's own functions. Each returns a status, which is 0 for success.
  int (*broadcast)(const void*, void*, Count, Type, int root, Comm, Stream) = nullptr;
  int (*reduce)(const void*, void*, Count, Type, Op, int root, Comm, Stream) = nullptr;
  int (*all_reduce)(const void*, void*, Count, Type, Op, Comm, Stream) = nullptr;
  int (*all_gather)(const void*, void*, Count, Type, Comm, Stream) = nullptr;
  int (*reduce_scatter)(const void*, void*, Count, Type, Op, Comm, Stream) = nullptr;
  int (*send)(const void*, Count, Type, int peer, Comm, Stream) = nullptr;
  int (*recv)(void*, Count, Type, int peer, Comm, Stream) = nullptr;
  int (*group_start)() = nullptr;
  int (*group_end)() = nullptr;
  int (*create_premul_sum)(Op*, void* factor, Type, int residence, Comm) = nullptr;
  int (*destroy_op)(Op, Comm) = nullptr;
  int (*destroy)(Comm) = nullptr;
  // Null where the library lacks them.
  int (*abort)(Comm) = nullptr;
  int (*async_error)(Comm, int* status) = nullptr;
};

}  // namespace colligo::device
