#include "device/staged_message.hpp"

namespace colligo::device {
namespace {

// Limits how many short messages copy at once. Any number may be waiting for one stream, and all would take a pinned
// block as soon as it became ready.
constexpr int max_short_copies = 4;

}  // namespace

StagedMessage::StagedMessage(Driver& driver, const Buffer& buffer, std::shared_ptr<CopyStreams> streams,
                             Watchdog watchdog)
    : driver_(driver),
      buffer_(bytes_of(buffer)),
      index_(buffer.device.index),
      streams_(std::move(streams)),
      watchdog_(std::move(watchdog)),
      ready_(driver.record(buffer.device)) {}

StagedMessage::~StagedMessage() {
  const auto has_ended = [this](const Event& copy) { return !copy || driver_.reached(copy); };
  if (block_ && !poll_briefly([&] { return std::ranges::all_of(copies_, has_ended); })) block_->abandon();
  if (counted_) --streams_->short_copies;
}

/// Polls `event`, and resets it once it is reached. Throws if the message's time has run out.
bool StagedMessage::reached(Event& event) {
  if (event && driver_.reached(event)) event = nullptr;
  if (event) watchdog_.check_own_device();
  return !event;
}

std::byte* StagedMessage::pinned(std::size_t piece) {
  if (!block_) block_.emplace(driver_, index_, copies_.size() * piece_bytes);
  return block_->data() + piece % copies_.size() * piece_bytes;
}

void StagedMessage::copy_next_piece(const std::shared_ptr<void>& stream, void* to, const void* from,
                                    std::size_t bytes) {
  const Device queue{.index = index_, .stream = stream.get()};
  driver_.copy(queue, to, from, bytes);
  last_copy(next_piece_++) = driver_.record(queue);
}

ConstBytes StagedMessage::read(std::size_t at) {
  if (!ready()) return {};
  const auto on_device = [this](std::size_t piece) { return window(buffer_, piece * piece_bytes, piece_bytes); };
  const std::size_t piece = at / piece_bytes;
  while (next_piece_ < piece + copies_.size() && !on_device(next_piece_).empty()) {
    const Bytes next = on_device(next_piece_);
    copy_next_piece(streams_->to_host, pinned(next_piece_), next.data(), next.size());
  }
  if (!reached(last_copy(piece))) return {};
  return ConstBytes(pinned(piece), on_device(piece).size()).subspan(at % piece_bytes);
}

void StagedMessage::write(ConstBytes next) {
  while (!next.empty()) {
    // Block until the piece's previous copy has ended, because the caller cannot keep `next` for later. The wait is
    // short: that copy is queued only behind other copies.
    poll_until([this] { return reached(last_copy(next_piece_)); }, [] {});
    const ConstBytes part = window(next, 0, piece_bytes - filled_);
    put(pinned(next_piece_) + filled_, part);
    filled_ += part.size();
    next = next.subspan(part.size());
    if (filled_ == piece_bytes) flush();
  }
}

void StagedMessage::flush() {
  if (filled_ == 0) return;
  copy_next_piece(streams_->to_device, buffer_.data() + next_piece_ * piece_bytes, pinned(next_piece_),
                  std::exchange(filled_, 0));
}

bool StagedMessage::finished() {
  if (!whole_.empty()) {
    if (!ready() || streams_->short_copies >= max_short_copies) return false;
    ++streams_->short_copies;
    counted_ = true;
    write(std::exchange(whole_, {}));
  }
  flush();
  return std::ranges::all_of(copies_, [this](Event& copy) { return reached(copy); });
}

}  // namespace colligo::device
