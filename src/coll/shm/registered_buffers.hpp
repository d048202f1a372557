#pragma once

#include <functional>
#include <vector>

#include "coll/shm/primitives.hpp"
#include "transport/shm/fd_exchange.hpp"
#include "transport/shm/heap.hpp"

namespace colligo::coll {

/// Gives ranks direct (zero-copy) access to each other's allocated buffers, for the duration of one call.
///
/// A peer may be stopped in the middle of a call, and resume after the buffer's owner has failed the call. Its late
/// reads are harmless, since it sees the failure before it posts again. Its late writes are never seen, since it writes
/// only to whole pages of an output, and the owner replaces those with `heap::withdraw`. Used by one thread at a time.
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

  /// If all ranks' buffers are in their heaps, calls `use` and returns true. `use` must end with a step, so that no
  /// rank returns while peers access its buffers. On false, the caller must run the whole collective through the slots.
  bool try_zero_copy(const Buffers& buffers, const std::function<void()>& use);

  /// Withdraws the output that a failed call exposed, and unmaps the peers' heaps. Call only once the group has shut
  /// down or its failure has been published.
  void close();

  // The following are valid only inside `use`.

  const std::byte* input(int peer) const { return heaps_[peer].memory.get() + peer_offsets_[peer].input; }
  /// Null if `peer` has exposed no output.
  std::byte* output(int peer) const {
    return peer_offsets_[peer].output == none ? nullptr : heaps_[peer].memory.get() + peer_offsets_[peer].output;
  }
  double factor(int rank) const { return peer_offsets_[rank].factor; }
  /// The range of an output of `length` bytes that lies in whole pages on every rank, and so may be written by peers.
  std::pair<std::size_t, std::size_t> writable(std::size_t length) const;

 private:
  static constexpr std::uint64_t none = UINT64_MAX;

  /// A zero-copy proposal: offsets in the owner's heap. With two ranks it fits inline in the slot header.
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

  bool write_descriptors(const Buffers& buffers);
  bool exchange_descriptors();
  bool map_heaps(Signature signature);
  std::uint64_t key_of(int lender) const;
  std::optional<shm::FdMessage> collect(int lender) const;

  ShmPrimitives& primitives_;
  // By rank: what each peer proposed to this rank. This rank's own entry has no meaningful `input`.
  std::vector<BufferOffsets> peer_offsets_;
  std::vector<std::shared_ptr<void>> held_;  // Keeps this rank's buffers allocated until the peers finish.
  Bytes exposed_;                            // The output that peers may be writing.
  std::vector<Mapping> heaps_;
  bool offered_ = false;  // Set during `try_zero_copy`, and stays set if that throws.
  bool possible_ = true;  // Whether the group can use zero-copy. Equal on all ranks.
};

}  // namespace colligo::coll
