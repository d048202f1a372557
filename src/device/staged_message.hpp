#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <vector>

#include "device/pinned_block.hpp"
#include "device/watchdog.hpp"
#include "util/bytes.hpp"

namespace colligo::device {

/// The streams on which a group's messages copy to and from one device.
struct CopyStreams {
  std::shared_ptr<void> to_host;
  std::shared_ptr<void> to_device;
  std::atomic<int> short_copies = 0;  ///< Short messages that hold a pinned block. Guards no data.
};

/// Moves one message between a device and the host through two pinned pieces: the device copies one while the host
/// empties or fills the other. The methods are those of `p2p::DeviceBuffer`.
class StagedMessage {
 public:
  static constexpr std::size_t piece_bytes = 256 << 10;

  StagedMessage(Driver& driver, const Buffer& buffer, std::shared_ptr<CopyStreams> streams, Watchdog watchdog);
  ~StagedMessage();

  bool ready() { return reached(ready_); }
  bool finished();
  ConstBytes read(std::size_t at);
  void write(ConstBytes next);
  void write_when_ready(ConstBytes next) { whole_.insert(whole_.end(), next.begin(), next.end()); }

  Watchdog& watchdog() { return watchdog_; }

 private:
  bool reached(Event& event);
  std::byte* pinned(std::size_t piece);
  Event& last_copy(std::size_t piece) { return copies_[piece % copies_.size()]; }
  void copy_next_piece(const std::shared_ptr<void>& stream, void* to, const void* from, std::size_t bytes);
  void flush();

  Driver& driver_;
  Bytes buffer_;
  int index_;
  std::shared_ptr<CopyStreams> streams_;
  Watchdog watchdog_;
  Event ready_;

  std::optional<PinnedBlock> block_;  // Taken on first use, so that a waiting message pins no memory.
  std::array<Event, 2> copies_;
  std::size_t next_piece_ = 0;    // The first piece whose copy has not been enqueued.
  std::size_t filled_ = 0;        // The bytes that `write` has put in that piece.
  std::vector<std::byte> whole_;  // A short received message, kept until the stream is ready.
  bool counted_ = false;          // Whether this message is counted in `short_copies`.
};

}  // namespace colligo::device
