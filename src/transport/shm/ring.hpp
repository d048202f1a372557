// A queue of packets from one rank to another on the same host.
//
// Each packet takes one `RingCell`, a cache line that holds its sequence number, its header and a payload of up to 32
// bytes. So a short message costs its receiver one cache miss. A longer payload lies in a separate ring of bytes.
// The cells hold nothing else, so old data is never mistaken for a sequence number.
#pragma once

#include <cstring>
#include <utility>

#include "transport/shm/layout.hpp"

namespace colligo::shm {

/// What the two ends have in common. Each keeps its own position, and they find a payload by the same rule.
class RingEnd {
 public:
  RingEnd(const Layout& layout, int from, int to)
      : counters_(&layout.counters(from, to)),
        payloads_(layout.ring(from, to)),
        cells_(reinterpret_cast<RingCell*>(payloads_ + layout.ring_capacity())),
        capacity_(layout.ring_capacity()),
        cell_count_(layout.ring_cells()) {}

  /// Several payloads fit at once, so that the two sides' copies overlap.
  std::size_t max_payload() const { return capacity_ / 4; }

 protected:
  RingCell& cell(std::uint64_t index) const { return cells_[index & (cell_count_ - 1)]; }
  std::uint32_t next_sequence() const { return static_cast<std::uint32_t>(cells_used_ + 1); }

  /// Where the payload of the next cell lies. One that would wrap around starts at the ring's beginning instead.
  std::byte* take_payload(std::size_t length) {
    if (length <= sizeof(RingCell::payload)) return cell(cells_used_).payload.data();
    const std::size_t to_end = capacity_ - (bytes_used_ & (capacity_ - 1));
    if (length > to_end) bytes_used_ += to_end;
    return payloads_ + (std::exchange(bytes_used_, bytes_used_ + round_up(length, line)) & (capacity_ - 1));
  }

  RingCounters* counters_;
  std::byte* payloads_;
  RingCell* cells_;
  std::size_t capacity_;
  std::size_t cell_count_;
  std::uint64_t cells_used_ = 0;  // By this end.
  std::uint64_t bytes_used_ = 0;
  std::uint64_t cells_freed_ = 0;  // As in `counters_`, when this end last read or wrote them.
  std::uint64_t bytes_freed_ = 0;
};

class RingWriter : public RingEnd {
 public:
  using RingEnd::RingEnd;

  /// Whether `packets` can be written that have `bytes` in all, at most `max_payload()`, and `longest` in one.
  bool has_room(std::size_t packets, std::size_t bytes, std::size_t longest) {
    const auto fits = [&] {
      return cells_used_ + packets - cells_freed_ <= cell_count_ &&
             bytes_used_ + bytes + longest + line - bytes_freed_ <= capacity_;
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
    RingCell& next = cell(cells_used_);
    put(take_payload(payload.size()), payload);
    std::memcpy(next.header.data(), &header, sizeof header);
    next.length = static_cast<std::uint32_t>(payload.size());
    next.sequence.store(next_sequence(), std::memory_order_release);
    ++cells_used_;
  }

  /// Takes the lines that the next messages will probably use away from the reader's cache, off their critical path.
  void prefetch(std::size_t length) const {
    constexpr std::size_t most = 4 << 10;
    prefetch_for_writing(&cell(cells_used_ + 4));  // The reader is about to poll the next one.
    if (length <= sizeof(RingCell::payload)) return;
    for (std::size_t at = 0; at < std::min(length, most); at += line) {
      prefetch_for_writing(payloads_ + ((bytes_used_ + at) & (capacity_ - 1)));
    }
  }
};

class RingReader : public RingEnd {
 public:
  using RingEnd::RingEnd;

  bool has_packet() const { return cell(cells_used_).sequence.load(std::memory_order_acquire) == next_sequence(); }

  /// Needs `has_packet`. The payload stays valid until `free_read_packets`.
  template <class Header>
  ConstBytes read(Header& header) {
    const RingCell& next = cell(cells_used_);
    std::memcpy(&header, next.header.data(), sizeof header);
    const std::size_t length = next.length;
    check_wire(length <= max_payload());
    const ConstBytes payload(take_payload(length), length);
    ++cells_used_;
    return payload;
  }

  /// Gives room back to the writer, an eighth of the ring at a time, and returns whether it did. A writer lacks room
  /// only when more than that is in use, so it never waits for the rest.
  bool free_read_packets() {
    if (cells_used_ - cells_freed_ < cell_count_ / 8 && bytes_used_ - bytes_freed_ < capacity_ / 8) return false;
    counters_->cells_freed.store(cells_freed_ = cells_used_, std::memory_order_release);
    counters_->bytes_freed.store(bytes_freed_ = bytes_used_, std::memory_order_release);
    return true;
  }
};

}  // namespace colligo::shm
