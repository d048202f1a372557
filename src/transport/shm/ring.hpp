// The two queues of packets between two ranks on the same host, one in each direction.
//
// Each packet takes one `RingCell`, a cache line that holds its sequence number, its header and a payload of up to 32
// bytes. So a short message costs its receiver one cache miss. The cells hold nothing else, so old data is never
// mistaken for a sequence number.
//
// A longer payload goes in a *block* if its sender owns one, and otherwise in a ring of bytes. Each rank starts with a
// few blocks, and a block then belongs to the rank that read it last. That rank's next payload overwrites lines that
// are still in its cache, so traffic in both directions moves each line between the cores once and not twice.
#pragma once

#include <cstring>
#include <utility>

#include "transport/shm/ring_layout.hpp"

namespace colligo::shm {

/// One rank's ends of the two rings.
class RingPair {
 public:
  using Header = decltype(RingCell::header);

  RingPair(const RingLayout& layout, int own, int peer)
      : capacity_(layout.ring_capacity()),
        cell_count_(layout.ring_cells()),
        block_size_(layout.block_size()),
        out_(layout, own, peer),
        in_(layout, peer, own) {
    // Both ranks number the blocks alike: first those of the ring from the lower rank.
    for (std::size_t index = 0; index < layout.ring_blocks(); ++index) {
      const std::size_t first = 1 + index;
      const std::size_t second = first + layout.ring_blocks();
      blocks_[first] = layout.blocks(std::min(own, peer), std::max(own, peer)) + index * block_size_;
      if (own != peer) blocks_[second] = layout.blocks(std::max(own, peer), std::min(own, peer)) + index * block_size_;
      owned_[owned_count_++] = static_cast<std::uint8_t>(own <= peer ? first : second);
    }
  }

  /// Several payloads fit at once, so that the two sides' copies overlap.
  std::size_t max_payload() const { return capacity_ / 4; }
  std::size_t block_size() const { return block_size_; }

  /// Whether `bytes`, at most `max_payload()`, can be written in packets of `fragment` bytes, a multiple of a line.
  /// Assumes that the payload goes in the ring of bytes, even if a block is free.
  bool has_room(std::size_t bytes, std::size_t fragment) {
    const std::size_t packets = bytes <= fragment ? 1 : (bytes + fragment - 1) / fragment;
    const std::size_t skipped = bytes > bytes_to_end(out_) ? bytes_to_end(out_) % fragment : 0;
    const std::size_t needed = fits_cell(bytes) ? 0 : skipped + round_up(bytes, line);
    const auto fits = [&] {
      return out_.cell_position + packets - out_.cells_freed <= cell_count_ &&
             out_.byte_position + needed - out_.bytes_freed <= capacity_;
    };
    if (fits()) return true;
    out_.cells_freed = out_.counters->cells_freed.load(std::memory_order_acquire);
    out_.bytes_freed = out_.counters->bytes_freed.load(std::memory_order_acquire);
    return fits();
  }

  /// Needs `has_room`.
  void write(const Header& header, ConstBytes payload) {
    if (out_.cell_position == 0) out_.counters->used.store(true, std::memory_order_relaxed);
    const std::size_t block = would_use_block(payload.size()) ? owned_[--owned_count_] : 0;
    RingCell& next = cell(out_);
    prefetch_for_writing(&next);  // So that this miss overlaps with those of the payload.
    put(block != 0 ? blocks_[block] : advance_payload(out_, payload.size()), payload);
    for (std::size_t word = 0; word < header.size(); ++word) next.header[word] = header[word];
    next.extent = static_cast<std::uint32_t>(payload.size() | block << RingCell::length_bits);
    next.sequence.store(static_cast<std::uint32_t>(++out_.cell_position), std::memory_order_release);
  }

  /// Takes up to `most` bytes that another payload of this length would use out of the reader's cache, ahead of that
  /// send.
  void prefetch(std::size_t length, std::size_t most) const {
    if (fits_cell(length) || would_use_block(length)) return;
    for (std::size_t at = 0; at < std::min(length, most); at += line) {
      prefetch_for_writing(out_.payloads + ((out_.byte_position + at) & (capacity_ - 1)));
    }
  }

  bool has_packet() const {
    if (in_.cell_position == 0 && !in_.counters->used.load(std::memory_order_relaxed)) return false;
    return cell(in_).sequence.load(std::memory_order_acquire) == static_cast<std::uint32_t>(in_.cell_position + 1);
  }

  /// These two need `has_packet`. `read` goes on to the next packet, and its payload is valid until `free_read_packet`.
  const Header& header() const { return cell(in_).header; }
  ConstBytes read() {
    const std::uint32_t extent = cell(in_).extent;
    const std::size_t length = extent & ((1 << RingCell::length_bits) - 1);
    const std::size_t block = extent >> RingCell::length_bits;
    check_wire(block == 0 ? length <= max_payload()
                          : length <= block_size_ && block < blocks_.size() && blocks_[block] != nullptr &&
                                owned_count_ < owned_.size());
    const ConstBytes payload(block != 0 ? blocks_[block] : advance_payload(in_, length), length);
    read_block_ = static_cast<std::uint8_t>(block);
    ++in_.cell_position;
    return payload;
  }

  /// Takes the packet's block, if it has one. Gives room back to the writer, an eighth of the ring at a time, and
  /// returns whether it did. A full ring has more than an eighth unread, so the batching cannot stall the writer.
  bool free_read_packet() {
    if (read_block_ != 0) owned_[owned_count_++] = read_block_;
    if (in_.cell_position - in_.cells_freed < cell_count_ / 8 && in_.byte_position - in_.bytes_freed < capacity_ / 8) {
      return false;
    }
    in_.counters->cells_freed.store(in_.cells_freed = in_.cell_position, std::memory_order_release);
    in_.counters->bytes_freed.store(in_.bytes_freed = in_.byte_position, std::memory_order_release);
    return true;
  }

 private:
  /// One end of one ring. Each end keeps its own position, and the two find a payload by the same rule.
  struct End {
    End(const RingLayout& layout, int from, int to)
        : counters(&layout.counters(from, to)), payloads(layout.ring(from, to)), cells(layout.cells(from, to)) {}

    RingCounters* counters;
    std::byte* payloads;
    RingCell* cells;
    std::uint64_t cell_position = 0;  // Running totals of this end.
    std::uint64_t byte_position = 0;
    std::uint64_t cells_freed = 0;  // As in `counters`, when this end last read or wrote them.
    std::uint64_t bytes_freed = 0;
  };

  static bool fits_cell(std::size_t length) { return length <= sizeof(RingCell::payload); }
  bool would_use_block(std::size_t length) const {
    return !fits_cell(length) && length <= block_size_ && owned_count_ > 0;
  }

  RingCell& cell(const End& end) const { return end.cells[end.cell_position & (cell_count_ - 1)]; }
  std::size_t bytes_to_end(const End& end) const { return capacity_ - (end.byte_position & (capacity_ - 1)); }

  /// Where the payload of the next cell lies, if not in a block. One that would wrap around starts at the ring's
  /// beginning instead.
  std::byte* advance_payload(End& end, std::size_t length) const {
    if (fits_cell(length)) return cell(end).payload.data();
    if (length > bytes_to_end(end)) end.byte_position += bytes_to_end(end);
    const std::uint64_t start = std::exchange(end.byte_position, end.byte_position + round_up(length, line));
    return end.payloads + (start & (capacity_ - 1));
  }

  std::size_t capacity_;
  std::size_t cell_count_;
  std::size_t block_size_;
  End out_;
  End in_;
  std::size_t owned_count_ = 0;
  std::array<std::uint8_t, 2 * RingLayout::max_ring_blocks> owned_{};  // A stack, with the block read last on top.
  std::uint8_t read_block_ = 0;
  std::array<std::byte*, 1 + 2 * RingLayout::max_ring_blocks> blocks_{};  // By number, from 1 on.
};

}  // namespace colligo::shm
