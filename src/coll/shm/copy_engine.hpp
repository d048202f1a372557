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

/// Does a rank's copying and reducing. In a long call it writes past the caches, and shares the work with helper
/// threads if the rank has cores for them. Used by one thread at a time.
class CopyEngine {
 public:
  explicit CopyEngine(const shm::Tuning& tuning) : tuning_(tuning) {}
  ~CopyEngine();
  CopyEngine(const CopyEngine&) = delete;

  /// Before each call: the bytes of this rank's input or of its output, whichever is longer, and of the output.
  void expect(std::size_t longest, std::size_t output) {
    sharing_ = tuning_.copy_threads > 1 && longest >= tuning_.least_for_threads;
    streaming_ = output >= tuning_.least_streamed;
  }

  /// Copies bytes that will soon be read again, or to where this rank has just read.
  void copy(std::byte* to, ConstBytes from) {
    if (sharing_) return copy_long(to, from, false);
    put(to, from);
  }

  /// Copies to the caller's output.
  void deliver(Bytes to, const std::byte* from) {
    if (sharing_ || streaming_) return copy_long(to.data(), {from, to.size()}, streaming_);
    get(to, from);
  }

  /// After reading a lane that no other rank reads.
  void finish(ConstBytes lane) const {
    if (lane.size() >= tuning_.least_claimed && !sharing_) shm::take_line_ownership(lane);
  }

  void reduce(Dtype dtype, const Reduction& reduction, const kernels::Operands& operands) {
    // The caller's own function may count on one thread.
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

  std::atomic<int> untaken_ = 0;     // Stored with release, after the task; whoever takes one acquires.
  std::atomic<int> unfinished_ = 0;  // Lowered with release, after the work; the sharer acquires.
  std::atomic<bool> ending_ = false;
  EventCount work_;
  EventCount done_;
  bool helpers_started_ = false;
  std::vector<std::thread> helpers_;
};

}  // namespace colligo::coll
