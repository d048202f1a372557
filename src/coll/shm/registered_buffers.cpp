#include "coll/shm/registered_buffers.hpp"

#include "util/digest.hpp"
#include "util/exceptions.hpp"

namespace colligo::coll {

bool RegisteredBuffers::try_zero_copy(const Buffers& buffers, const std::function<void()>& use) {
  bool zero_copy = possible_ && write_descriptors(buffers);
  offered_ = true;
  exposed_ = buffers.output;
  try {
    zero_copy = zero_copy && exchange_descriptors() && map_heaps(buffers.signature);
  } catch (const Disagreement&) {
    exposed_ = {};  // All ranks throw this, before any has written to an output.
    throw;
  }
  if (zero_copy) use();
  offered_ = false;
  exposed_ = {};
  held_.clear();
  return zero_copy;
}

void RegisteredBuffers::close() {
  shm::heap::withdraw(std::exchange(exposed_, {}));
  for (int peer = 0; peer < primitives_.size(); ++peer) {
    heaps_[peer].memory = nullptr;
    if (offered_) capture_exception([&] { collect(peer); });  // Drop any heap descriptor still queued.
  }
  offered_ = false;
  held_.clear();
}

/// Begins a step, and writes this rank's `BufferOffsets` to each peer's lane. Returns false, without beginning the
/// step, if a buffer is not in the heap.
bool RegisteredBuffers::write_descriptors(const Buffers& buffers) {
  BufferOffsets& own = peer_offsets_[primitives_.rank()] = {.factor = buffers.factor};
  const auto locate = [&](ConstBytes bytes, std::uint64_t& offset) {
    if (bytes.empty()) return true;
    auto place = shm::heap::find(bytes);
    if (!place) return false;
    offset = place->offset;
    own.heap_size = place->file_size;
    if (held_.empty() || held_.back() != place->allocation) held_.push_back(std::move(place->allocation));
    return true;
  };
  if (!locate(buffers.output, own.output)) return false;
  for (int peer = 0; peer < primitives_.size(); ++peer) {
    if (peer != primitives_.rank() && !locate(buffers.input(peer), peer_offsets_[peer].input)) return false;
  }

  primitives_.begin(buffers.signature, {primitives_.size() - 1, sizeof(BufferOffsets)});
  for (int lane = 0; lane < primitives_.size() - 1; ++lane) {
    own.input = peer_offsets_[primitives_.after(lane + 1)].input;
    std::memcpy(primitives_.outgoing(lane), &own, sizeof own);
  }
  return true;
}

bool RegisteredBuffers::exchange_descriptors() {
  if (!primitives_.propose()) return false;
  for (int distance = 1; distance < primitives_.size(); ++distance) {
    const int peer = primitives_.after(distance);
    std::memcpy(&peer_offsets_[peer], primitives_.incoming(peer, primitives_.lane_from(peer)), sizeof(BufferOffsets));
  }
  return true;
}

std::uint64_t RegisteredBuffers::key_of(int lender) const {
  return Digest().add(primitives_.comm_state().rank_map().context_id).add(lender).value();
}

std::optional<shm::FdMessage> RegisteredBuffers::collect(int lender) const {
  const fault::PeerTable& job = *primitives_.comm_state().rank_map().job;
  return job.fd_exchange->collect(job.secret, key_of(lender), {});
}

/// Maps the peers' heaps that are new or have grown. Each rank sends its descriptor to one peer in each step, because
/// the kernel limits the descriptors in flight. If any rank fails to receive or map a heap, this returns false and the
/// group never uses zero-copy again.
bool RegisteredBuffers::map_heaps(Signature signature) {
  const auto grown = [&](int rank) { return peer_offsets_[rank].heap_size > heaps_[rank].size; };
  bool any = false;
  for (int rank = 0; rank < primitives_.size(); ++rank) any = any || grown(rank);
  if (!any) return true;

  const fault::CommState& comm_state = primitives_.comm_state();
  const fault::PeerTable& job = *comm_state.rank_map().job;
  const auto give = [&](int peer) {
    const std::string& fd_exchange = job.peer_infos[comm_state.members()[comm_state.locals()[peer]]].fd_exchange;
    shm::FdExchange::deliver(fd_exchange, job.secret, {key_of(primitives_.rank()), shm::heap::file()});
  };
  const auto take = [&](int peer) {
    heaps_[peer].memory = nullptr;
    if (const auto fd_message = collect(peer)) heaps_[peer].memory = shm::map_memory(fd_message->memory);
  };
  bool lacking = false;
  for (int distance = 1; distance < primitives_.size(); ++distance) {
    const int lender = primitives_.after(primitives_.size() - distance);
    if (grown(primitives_.rank()))
      capture_exception([&] { give(primitives_.after(distance)); });  // The receiver reports a failure.
    primitives_.meet(signature);
    if (!grown(lender)) continue;
    capture_exception([&] { take(lender); });
    lacking = lacking || !heaps_[lender].memory;
  }
  primitives_.meet(signature, lacking ? 1 : 0);
  possible_ = primitives_.largest_aux() == 0;
  for (int rank = 0; rank < primitives_.size(); ++rank) {
    heaps_[rank].size = std::max<std::size_t>(heaps_[rank].size, peer_offsets_[rank].heap_size);
    if (!possible_) heaps_[rank].memory = nullptr;
  }
  return possible_;
}

std::pair<std::size_t, std::size_t> RegisteredBuffers::writable(std::size_t length) const {
  std::size_t start = 0;
  std::size_t end = length;
  for (const BufferOffsets& offsets : peer_offsets_) {
    if (offsets.output == none) continue;
    const auto pages = shm::heap::whole_pages(offsets.output, length);
    start = std::max(start, pages.first);
    end = std::min(end, pages.second);
  }
  return {start, end};
}

}  // namespace colligo::coll
