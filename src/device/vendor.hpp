// The functions that NCCL, RCCL and oneCCL have in common. A plugin fills the table for each of them.
#pragma once

#include <colligo/error.hpp>
#include <cstddef>
#include <string>
#include <thread>

namespace colligo::device {

/// The vendors number these alike.
enum class VendorType : int { int8, uint8, int32, uint32, int64, uint64, float16, float32, float64, bfloat16 };
enum class VendorOp : int { sum, product, max, min, avg };
inline constexpr int vendor_host_scalar = 1;
inline constexpr int vendor_in_progress = 7;  ///< The status of a non-blocking call that has not ended.

/// A rank's place in a communicator that is about to be made.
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

  /// The communicator to launch on, and an idle parent from which it was split, if the library has such.
  ///
  /// NCCL must not abort a blocking communicator while a thread is launching on it, and a launch may block on a lost
  /// peer. A non-blocking communicator may be aborted, but starts a thread for every launch. So `comm` blocks, and
  /// shares its resources with `parent`, among them the flag that an abort sets. Aborting `parent` ends the launch.
  struct Comms {
    Comm comm = nullptr;
    Comm parent = nullptr;
  };

  /// What one rank hands to all ranks, so that they find each other in `connect`. Both throw Error, and `connect` may
  /// block for ever if a rank is lost.
  virtual std::string make_id(const VendorRank& self) = 0;
  virtual Comms connect(const VendorRank& self, const std::string& id) = 0;

  /// The library's latest warning. It is one text for the whole process, and is never cleared.
  virtual std::string last_error() = 0;
  /// `status` in words, with `last_error()` unless that is still `earlier_error`, as read before the call.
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
