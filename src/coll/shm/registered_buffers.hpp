#pragma once

#include <functional>
#include <vector>

#include "coll/shm/primitives.hpp"
#include "transport/shm/fd_exchange.hpp"
#include "transport/shm/heap.hpp"

namespace colligo::coll {

/// Lets ranks use each other's allocated buffers where they lie, for the length of a call.
///
/// A peer may freeze in the middle of a call, and wake after the lender has given up. What it then reads harms nobody,
/// since it learns of the failure before it posts again. What it writes is never seen, since it writes only to whole
/// pages of an output, and a lender whose call fails withdraws those. Used by one thread at a time.
class RegisteredBuffers {
 public:
  explicit RegisteredBuffers(ShmPrimitives& primitives)
      : primitives_(primitives), peer_offsets_(primitives.size()), heaps_(primitives.size()) {}

  struct Buffers {
    Signature signature;
    std::function<ConstBytes(int)> input;  ///< What each peer may read.
    Bytes output{};                        ///< Where all may write.
    double factor = 1;
  };

  /// If every rank lends its buffers, calls `use`, which must end with a step, and returns true. Otherwise the call
  /// is still to be made, from its beginning.
  bool try_zero_copy(const Buffers& buffers, const std::function<void()>& use);

  /// Once the group has shut down, or its failure is there for all to see: takes back what a failed call lent, and
  /// lets go of the peers' memory.
  void close();

  // Within `use`, and for any peer.

  const std::byte* input(int peer) const { return heaps_[peer].memory.get() + peer_offsets_[peer].input; }
  /// Null if it has none.
  std::byte* output(int peer) const {
    return peer_offsets_[peer].output == none ? nullptr : heaps_[peer].memory.get() + peer_offsets_[peer].output;
  }
  double factor(int rank) const { return peer_offsets_[rank].factor; }
  /// The start and end of what may be written in every rank's output of `length` bytes.
  std::pair<std::size_t, std::size_t> writable(std::size_t length) const;

 private:
  static constexpr std::uint64_t none = UINT64_MAX;

  /// Offsets in the lender's heap. Two ranks' offers travel in the posts' own lines.
  struct BufferOffsets {
    std::uint64_t input = 0;
    std::uint64_t output = none;
    std::uint64_t heap_size = 0;
    double factor = 1;
  };

  static_assert(sizeof(BufferOffsets) <= sizeof(shm::SlotHeader::small));

  struct Mapping {
    shm::Segment memory;
    std::size_t size = 0;
  };

  bool write_offers(const Buffers& buffers);
  bool exchange_offers();
  bool map_heaps(Signature signature);
  std::uint64_t key_of(int lender) const;
  std::optional<shm::FdMessage> collect(int lender) const;

  ShmPrimitives& primitives_;
  std::vector<BufferOffsets> peer_offsets_;  // Each peer's to this rank; and this rank's, but for the input.
  std::vector<std::shared_ptr<void>> held_;  // Stays allocated until the peers have finished.
  Bytes exposed_;                            // What they may be writing.
  std::vector<Mapping> heaps_;
  bool offered_ = false;  // In the call in progress, or in one that failed.
  bool possible_ = true;  // Equal on all ranks.
};

}  // namespace colligo::coll
