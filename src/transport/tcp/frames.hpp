// Reading and writing frames on a non-blocking socket. A frame is a header, padding if its payload is long, and the
// payload.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "control/socket.hpp"
#include "util/bytes.hpp"

namespace colligo::transport {

/// The kernel copies with `rep movsb`, which on AMD's Zen 3 is ten times slower when the destination lies 1 to 31 bytes
/// further into its page than the source. Large buffers and the kernel's both start near the top of a page, so the
/// header of a long payload is padded to this length, which keeps them apart.
inline constexpr std::size_t padded_header_bytes = 320;

/// The bytes of a frame that precede a payload of `length` bytes.
constexpr std::size_t payload_offset(std::size_t header_bytes, std::size_t length) {
  return length < (32 << 10) ? header_bytes : padded_header_bytes;
}

template <class Header>
ConstBytes header_bytes(const Header& header) {
  return std::as_bytes(std::span(&header, 1));
}

/// Writes what is left of a frame: its padded `header` from byte `written` on, and then `payload`.
/// `offset` is the frame's `payload_offset`. Returns as `Socket::send` does.
ssize_t write_frame(control::Socket& socket, ConstBytes header, std::size_t offset, std::size_t written,
                    ConstBytes payload);

/// Why a connection ended, for an error text. `error` is an errno value, or 0 if the peer closed the connection.
std::string describe_end(int error);

/// Reads a socket through a small buffer, so that one system call reads a header and a short payload. The rest of a
/// long payload goes straight to its destination.
class FrameReader {
 public:
  /// Call when polling reports input. Until then, and again after a short read, the reader makes no system call. After
  /// `hung_up` it reads on until the end, which an edge-triggered poll would not report again.
  void mark_readable(bool hung_up) {
    readable_ = true;
    hung_up_ = hung_up_ || hung_up;
  }

  /// The bytes that have been read ahead.
  ConstBytes unread() const { return ConstBytes(ahead_).subspan(first_, last_ - first_); }
  /// Adds to `unread`. Returns whether there was anything to add.
  bool read_ahead(control::Socket& socket);
  void skip(std::size_t count) { first_ += count; }

  /// Fills as much of `into` as has arrived, and returns that count.
  std::size_t read(control::Socket& socket, Bytes into);

  /// The bytes taken from the socket so far.
  std::uint64_t total() const { return total_; }
  /// Once the input has ended: an errno value, or 0 for the end of file.
  std::optional<int> end() const { return end_; }
  /// Drops `unread`, and reads no more.
  void stop() {
    first_ = last_;
    end_ = end_.value_or(0);
  }

 private:
  std::size_t read_socket(control::Socket& socket, Bytes into);

  std::vector<std::byte> ahead_;
  std::size_t first_ = 0;
  std::size_t last_ = 0;
  std::uint64_t total_ = 0;
  bool readable_ = false;
  bool hung_up_ = false;
  std::optional<int> end_;
};

}  // namespace colligo::transport
