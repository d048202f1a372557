#pragma once

#include <colligo/call.hpp>
#include <vector>

#include "coll/shm/copy_engine.hpp"
#include "coll/shm/registered_buffers.hpp"

namespace colligo::coll {

/// What ranks learn by comparing a call.
struct CallSummary {
  std::size_t longest = 0;  ///< Bytes of the longest block on any rank.
  std::uint8_t flags = 0;   ///< The bitwise OR of all ranks' flags.
};

/// The collectives among the ranks of one host. Used by one thread at a time, on calls whose arguments are valid.
///
/// Each method is itself a collective. It returns only if all ranks made the same call, and otherwise throws
/// `Disagreement`, or the group's failure.
class Collectives {
 public:
  explicit Collectives(OpMonitor& op_monitor);

  ShmPrimitives& primitives() { return primitives_; }
  /// Sets the thresholds. All ranks must call this between the same two collectives.
  void tune(const shm::Tuning& tuning);

  /// Carries out a call on host buffers.
  void run(const Call& call);

  /// Checks that all ranks made the same call, and touches no buffer. The caller defines the meaning of `flags`.
  CallSummary agree(const Call& call, std::uint8_t flags = 0);

  /// Takes the place of a call with invalid arguments. Returns only if all ranks refused their calls.
  void refuse();

  /// Releases zero-copy state after the last call. If that call failed, the failure must have been reported already.
  void close() { registered_.close(); }

 private:
  using Inputs = std::function<ConstBytes(int rank)>;
  using Outputs = std::function<Bytes(int rank)>;

  /// The bytes of one lane in one step.
  std::size_t piece_for(int lanes, std::size_t element, std::size_t chunk) const {
    const auto count = static_cast<std::uint32_t>(std::max(lanes, 1));
    const std::size_t wanted = std::min(std::max(chunk / count, tuning_.least_piece), shm::Slot::capacity / count);
    // Avoid the division, whose cost is measurable in a short call. Only a custom reduction has elements that do not
    // divide a cache line. `std::has_single_bit` is avoided too: it is a library call on baseline x86-64.
    if ((element & (element - 1)) == 0 && element <= shm::line) return wanted / shm::line * shm::line;
    return std::max(wanted / shm::line * shm::line / element * element, element);
  }

  std::size_t slice_of(const Call& call, std::size_t length) const;
  bool wants_zero_copy(const Call& call) const;

  template <class Sent, class Received>
  void move(const Call& call, bool per_peer, Sent sent, Received received);
  void reduce_whole(const Call& call, ConstBytes input, Bytes output);
  template <class Input, class Output>
  void reduce_slices(const Call& call, Input input, Output output);
  void reduce_staged(const Call& call, ConstBytes input, Bytes output);
  void reduce(const Call& call);
  template <class Lane>
  void combine(const Call& call, Lane lane, ConstBytes own, std::byte* out, std::byte* copy);
  void finish_sources(std::size_t length) const;

  bool move_zero_copy(const Call& call, const Inputs& sent, const Outputs& received);
  bool reduce_zero_copy(const Call& call, ConstBytes input, Bytes output);
  bool reduce_scatter_zero_copy(const Call& call, const Inputs& input, Bytes output);
  void combine_zero_copy(const Call& call, ConstBytes input, std::size_t at, std::span<std::byte* const> outputs);

  ShmPrimitives primitives_;
  shm::Tuning tuning_;
  CopyEngine copy_engine_;
  RegisteredBuffers registered_;
  int rank_;
  int size_;
  std::vector<const std::byte*> sources_;  // Scratch, as are the next two.
  std::vector<double> factors_;
  std::vector<std::byte*> outputs_;
};

}  // namespace colligo::coll
