#pragma once

#include <colligo/buffer.hpp>

#include "transport/shm/layout.hpp"

namespace colligo::shm {

/// The head of each item that passes between two message engines; `length` bytes of payload follow it.
struct Frame {
  enum class Type : std::uint8_t {
    padding,  ///< Fills the end of the ring where the next frame would not fit.
    message,  ///< A whole short message.
    offer,    ///< The envelope of a message whose payload stays with the sender until it is granted.
    grant,    ///< Asks for the payload of offer `id`. Its own payload is from `DeviceBuffer::invite`.
    data,     ///< The next bytes of the oldest grant.
    credit,   ///< Returns `bytes` of credit, for whole messages that have been received.
    propose,  ///< In place of `data`, asks to move the oldest grant through a vendor's library.
    answer,   ///< Accepts that if `bytes` is 1, and declines it if 0.
  };

  Type type = Type::padding;
  Dtype dtype = Dtype::bytes;
  std::uint32_t length = 0;
  std::int64_t tag = 0;
  std::uint64_t bytes = 0;  ///< Of the whole message.
  std::uint64_t id = 0;

  std::size_t footprint() const { return round_up(sizeof(Frame) + length, line); }
};

/// A queue of frames from one rank to another. The sender only pushes and the receiver only drains.
class Ring {
 public:
  Ring(const Layout& layout, int from, int to)
      : counters_(&layout.counters(from, to)), start_(layout.ring(from, to)), capacity_(layout.ring_capacity()) {}

  /// Several frames fit at once, so that the two sides' copies overlap.
  static constexpr int frames_per_lap = 4;
  std::size_t max_length() const { return capacity_ / frames_per_lap - sizeof(Frame); }

  /// Appends `frame`, with a payload that `fill(std::byte*)` writes. Returns false if there is no room yet.
  template <class Fill>
  bool push(const Frame& frame, Fill fill) {
    const std::size_t to_end = capacity_ - position_ % capacity_;
    const std::size_t padding = frame.footprint() > to_end ? to_end : 0;
    const std::uint64_t end = position_ + padding + frame.footprint();
    if (end - read_ > capacity_) read_ = counters_->read.load(std::memory_order_acquire);
    if (end - read_ > capacity_) return false;

    if (padding > 0) *frame_at(position_) = {.length = static_cast<std::uint32_t>(padding - sizeof(Frame))};
    Frame* place = frame_at(position_ + padding);
    *place = frame;
    fill(reinterpret_cast<std::byte*>(place + 1));
    counters_->written.store(position_ = end, std::memory_order_release);
    return true;
  }

  /// Calls `visit(frame, payload)` for each frame that has arrived. Returns whether there was one.
  template <class Visit>
  bool drain(Visit visit) {
    const std::uint64_t written = counters_->written.load(std::memory_order_acquire);
    if (position_ == written) return false;
    while (position_ < written) {
      const Frame* frame = frame_at(position_);
      if (frame->type != Frame::Type::padding) visit(*frame, reinterpret_cast<const std::byte*>(frame + 1));
      counters_->read.store(position_ += frame->footprint(), std::memory_order_release);
    }
    return true;
  }

 private:
  Frame* frame_at(std::uint64_t position) const { return reinterpret_cast<Frame*>(start_ + position % capacity_); }

  RingCounters* counters_;
  std::byte* start_;
  std::size_t capacity_;
  std::uint64_t position_ = 0;  // This side's counter.
  std::uint64_t read_ = 0;      // The receiver's, as the sender last saw it.
};

}  // namespace colligo::shm
