#include "transport/tcp/frames.hpp"

#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

namespace colligo::transport {

ssize_t write_frame(control::Socket& socket, ConstBytes header, std::size_t offset, std::size_t written,
                    ConstBytes payload) {
  std::array<std::byte, padded_header_bytes> padded{};
  put(padded.data(), header);
  return socket.send(window(ConstBytes(padded).first(offset), written, offset), payload);
}

std::string describe_end(int error) {
  if (error == 0 || error == ECONNRESET || error == EPIPE) return "has closed its connection";
  if (error == EBADMSG) return "is cut off: its data was altered on the way";
  return "is cut off: " + std::generic_category().message(error);
}

std::size_t FrameReader::read_socket(control::Socket& socket, Bytes into) {
  if (!readable_ || end_) return 0;
  const ssize_t count = socket.recv(into);
  if (count == 0 || (count < 0 && errno != EAGAIN)) end_ = count == 0 ? 0 : errno;
  if (count < std::ssize(into) && !hung_up_) readable_ = false;
  if (count <= 0) return 0;
  total_ += count;
  return count;
}

bool FrameReader::read_ahead(control::Socket& socket) {
  if (!readable_) return false;
  constexpr std::size_t capacity = 4096;
  ahead_.resize(capacity);
  const std::size_t kept = last_ - first_;
  std::memmove(ahead_.data(), ahead_.data() + std::exchange(first_, 0), kept);
  last_ = kept + read_socket(socket, Bytes(ahead_).subspan(kept));
  return last_ > kept;
}

std::size_t FrameReader::read(control::Socket& socket, Bytes into) {
  const ConstBytes buffered = window(unread(), 0, into.size());
  put(into.data(), buffered);
  skip(buffered.size());
  return buffered.size() + (buffered.size() < into.size() ? read_socket(socket, into.subspan(buffered.size())) : 0);
}

}  // namespace colligo::transport
