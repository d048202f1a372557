#include "control/framed_socket.hpp"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

namespace colligo::control {

void FramedSocket::send(std::string_view message) {
  const auto length = static_cast<std::uint32_t>(message.size());
  output_.append(reinterpret_cast<const char*>(&length), sizeof length).append(message);
  flush();
}

bool FramedSocket::flush() {
  while (written_ < output_.size()) {
    const ssize_t count = socket_.send(std::as_bytes(std::span(output_).subspan(written_)));
    if (count < 0 && errno == EAGAIN) return false;
    if (count < 0) shutdown(socket_.get(), SHUT_WR);  // Nothing may follow a message that was cut short.
    written_ = count < 0 ? output_.size() : written_ + count;
  }
  std::string().swap(output_);  // Frees the memory of a long message.
  written_ = 0;
  return true;
}

std::optional<std::string_view> FramedSocket::receive() {
  for (std::array<char, 16 << 10> more; !error_;) {
    const std::string_view rest = std::string_view(input_).substr(consumed_);
    std::uint32_t length = 0;
    if (rest.size() >= sizeof length) std::memcpy(&length, rest.data(), sizeof length);
    if (length > max_length_) {
      error_ = std::make_error_code(std::errc::bad_message);
    } else if (rest.size() >= sizeof length + length) {
      consumed_ += sizeof length + length;
      return rest.substr(sizeof length, length);
    } else if (const ssize_t count = socket_.recv(std::as_writable_bytes(std::span(more))); count > 0) {
      input_.erase(0, std::exchange(consumed_, 0)).append(more.data(), count);
    } else if (count < 0 && errno == EAGAIN) {
      break;
    } else {
      error_.assign(count == 0 ? ECONNRESET : errno, std::generic_category());
    }
  }
  return std::nullopt;
}

}  // namespace colligo::control
