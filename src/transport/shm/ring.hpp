// A queue of packets from one rank to another on the same host.
//
// Each packet takes one `RingCell`, a cache line that holds its sequence number, its header and a payload of up to 32
// bytes. So a short message costs its receiver one cache miss. A longer payload lies in a separate ring of bytes.
// The cells hold nothing else, so old data is never mistaken for a sequence number.
#pragma once

#include <cstring>
#include <utility>

#include "transport/shm/ring_layout.hpp"

namespace colligo::shm {

/// What the two ends have in common. Each keeps its own position, and they find a payload by the same rule.
class RingEndpoint {
 public:
  RingEndpoint(const RingLayout& layout, int from, int to)
      : counters_(&layout.counters(from, to)),
        payloads_(layout.ring(from, to)),
        cells_(reinterpret_cast<RingCell*>(payloads_ + layout.ring_capacity())),
        capacity_(layout.ring_capacity()),
        cell_count_(layout.ring_cells()) {}

  /// Several payloads fit at once, so that the two sides' copies overlap.
  std::size_t max_payload() const { return capacity_ / 4; }

 protected:
  RingCell& cell(std::uint64_t index) const { return cells_[index & (cell_count_ - 1)]; }
  std::uint32_t next_sequence() const { return static_cast<std::uint32_t>(cell_position_ + 1); }

  std::size_t bytes_to_end() const { return capacity_ - (byte_position_ & (capacity_ - 1)); }

  /// Where the payload of the next cell lies. One that would wrap around starts at the ring's beginning instead.
  std::byte* advance_payload(std::size_t length) {
    if (length <= sizeof(RingCell::payload)) return cell(cell_position_).payload.data();
    if (length > bytes_to_end()) byte_position_ += bytes_to_end();
    return payloads_ + (std::exchange(byte_position_, byte_position_ + round_up(length, line)) & (capacity_ - 1));
  }

  RingCounters* counters_;
  std::byte* payloads_;
  RingCell* cells_;
  std::size_t capacity_;
  std::size_t cell_count_;
  std::uint64_t cell_position_ = 0;  // Running totals of this end.
  std::uint64_t byte_position_ = 0;
  std::uint64_t cells_freed_ = 0;  // As in `counters_`, when this end last read or wrote them.
  std::uint64_t bytes_freed_ = 0;
};

class RingWriter : public RingEndpoint {
 public:
  using RingEndpoint::RingEndpoint;

  /// Whether `bytes`, at most `max_payload()`, can be written in packets of `fragment` bytes, a multiple of a line.
  bool has_room(std::size_t bytes, std::size_t fragment) {
    const std::size_t packets = bytes <= fragment ? 1 : (bytes + fragment - 1) / fragment;
    const std::size_t skipped = bytes > bytes_to_end() ? bytes_to_end() % fragment : 0;
    const std::size_t needed = bytes <= sizeof(RingCell::payload) ? 0 : skipped + round_up(bytes, line);
    const auto fits = [&] {
      return cell_position_ + packets - cells_freed_ <= cell_count_ &&
             byte_position_ + needed - bytes_freed_ <= capacity_;
    };
    if (fits()) return true;
    cells_freed_ = counters_->cells_freed.load(std::memory_order_acquire);
    bytes_freed_ = counters_->bytes_freed.load(std::memory_order_acquire);
    return fits();
  }

  /// Needs `has_room`.
  template <class Header>
  void write(const Header& header, ConstBytes payload) {
    static_assert(sizeof header <= sizeof(RingCell::header));
    if (cell_position_ == 0) counters_->used.store(true, std::memory_order_relaxed);
    RingCell& next = cell(cell_position_);
    put(advance_payload(payload.size()), payload);
    std::memcpy(next.header.data(), &header, sizeof header);
    next.length = static_cast<std::uint32_t>(payload.size());
    next.sequence.store(next_sequence(), std::memory_order_release);
    ++cell_position_;
  }

  /// Takes the lines that another payload of this length would use out of the reader's cache, ahead of that send.
  void prefetch(std::size_t length) const {
    constexpr std::size_t most = 16 << 10;
    if (length <= sizeof(RingCell::payload)) return;
    for (std::size_t at = 0; at < std::min(length, most); at += line) {
      prefetch_for_writing(payloads_ + ((byte_position_ + at) & (capacity_ - 1)));
    }
  }
};

class RingReader : public RingEndpoint {
 public:
  using RingEndpoint::RingEndpoint;

  bool has_packet() const {
    if (cell_position_ == 0 && !counters_->used.load(std::memory_order_relaxed)) return false;
    return cell(cell_position_).sequence.load(std::memory_order_acquire) == next_sequence();
  }

  /// Needs `has_packet`. The payload stays valid until `free_read_packets`.
  template <class Header>
  ConstBytes read(Header& header) {
    const RingCell& next = cell(cell_position_);
    std::memcpy(&header, next.header.data(), sizeof header);
    const std::size_t length = next.length;
    check_wire(length <= max_payload());
    const ConstBytes payload(advance_payload(length), length);
    ++cell_position_;
    return payload;
  }

  /// Gives room back to the writer, an eighth of the ring at a time, and returns whether it did. A full ring has more
  /// than an eighth unread, so the batching cannot stall the writer.
  bool free_read_packets() {
    if (cell_position_ - cells_freed_ < cell_count_ / 8 && byte_position_ - bytes_freed_ < capacity_ / 8) return false;
    counters_->cells_freed.store(cells_freed_ = cell_position_, std::memory_order_release);
    counters_->bytes_freed.store(bytes_freed_ = byte_position_, std::memory_order_release);
    return true;
  }
};

}  // namespace colligo::shm
