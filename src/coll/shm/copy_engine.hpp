#pragma once

#include <atomic>
#include <functional>
#include <thread>
#include <vector>

#include "kernels/reduce.hpp"
#include "transport/shm/layout.hpp"
#include "transport/shm/tuning.hpp"
#include "util/bytes.hpp"
#include "util/wait.hpp"

namespace colligo::coll {

/// Does a rank's copying and reducing. In a long call it uses non-temporal stores, and shares the work with helper
/// threads if the rank has cores for them. Used by one thread at a time.
class CopyEngine {
 public:
  explicit CopyEngine(const shm::Tuning& tuning) : tuning_(tuning) {}
  ~CopyEngine();
  CopyEngine(const CopyEngine&) = delete;

  /// Chooses whether the next collective uses helper threads and non-temporal stores. `output` is the bytes of this
  /// rank's output, and `longest` those of its input or its output, whichever is longer.
  void expect(std::size_t longest, std::size_t output) {
    sharing_ = tuning_.copy_threads > 1 && longest >= tuning_.least_for_threads;
    streaming_ = output >= tuning_.least_streamed;
  }

  /// Copies through the cache. For bytes that will soon be read again, or a destination that this rank has just read.
  void copy(std::byte* to, ConstBytes from) {
    if (sharing_) return copy_long(to, from, false);
    put(to, from);
  }

  /// Copies to the caller's output, with non-temporal stores if the output is long.
  void deliver(Bytes to, const std::byte* from) {
    if (sharing_ || streaming_) return copy_long(to.data(), {from, to.size()}, streaming_);
    get(to, from);
  }

  /// Call after reading a lane that no other rank reads. May destroy its contents; see `take_line_ownership`.
  void finish(ConstBytes lane) const {
    if (lane.size() >= tuning_.least_owned && !sharing_) shm::take_line_ownership(lane);
  }

  void reduce(Dtype dtype, const Reduction& reduction, const kernels::Operands& operands) {
    // A custom reduction may not be thread-safe.
    if (sharing_ && reduction.op != Op::custom) return reduce_long(dtype, reduction, operands);
    kernels::reduce(dtype, reduction, operands);
  }

 private:
  using Task = std::function<void(std::size_t at, std::size_t length)>;

  void copy_long(std::byte* to, ConstBytes from, bool streamed);
  void reduce_long(Dtype dtype, const Reduction& reduction, const kernels::Operands& operands);
  void start_helpers();
  void share(std::size_t bytes, const Task& task);
  void copy_shares();
  void help();

  const shm::Tuning& tuning_;
  bool sharing_ = false;
  bool streaming_ = false;

  // Written only while no share is untaken or unfinished.
  const Task* task_ = nullptr;
  std::size_t bytes_ = 0;
  std::size_t share_bytes_ = 0;

  std::atomic<int> untaken_ = 0;     // Stored with release, after the task; `copy_shares` acquires.
  std::atomic<int> unfinished_ = 0;  // Decremented with release, after the work; `share` acquires.
  std::atomic<bool> ending_ = false;
  EventCount work_;
  EventCount done_;
  bool helpers_started_ = false;
  std::vector<std::thread> helpers_;
};

}  // namespace colligo::coll
