#pragma once

#include <poll.h>

#include <optional>
#include <string>
#include <string_view>
#include <system_error>

#include "control/socket.hpp"
#include "util/serialize.hpp"

namespace colligo::control {

/// Carries the messages of every control protocol, each as a 32-bit length and then its bytes. No method blocks. Not
/// thread-safe.
class FramedSocket {
 public:
  FramedSocket() = default;
  /// `max_length` bounds the messages that are received.
  FramedSocket(Socket socket, std::size_t max_length) : socket_(std::move(socket)), max_length_(max_length) {}

  /// Queues `message`, and flushes.
  void send(std::string_view message);
  /// Writes as much as possible of what is queued, and returns true if nothing is left. If writing fails, drops the
  /// queue and leaves it to `receive` to report the end, after the messages that arrived before it.
  bool flush();
  bool sending() const { return !output_.empty(); }

  /// Returns the next message if it has arrived whole. The view is valid until the next call.
  std::optional<std::string_view> receive();
  /// Also unpacks the message, and ends the connection if that fails.
  template <class Message>
  std::optional<Message> receive() {
    const auto bytes = receive();
    auto message = bytes ? unpack<Message>(*bytes) : std::nullopt;
    if (bytes && !message) error_ = std::make_error_code(std::errc::bad_message);
    return message;
  }

  /// Why `receive` will return no more: `connection_reset` if the peer has closed the connection, `bad_message` if it
  /// has sent one that is too long or malformed, or the system's error.
  std::error_code error() const { return error_; }

  const Socket& socket() const { return socket_; }
  /// What to poll for, in order to call `flush` and `receive`.
  pollfd interest() const { return {socket_.get(), sending() ? short{POLLIN | POLLOUT} : short{POLLIN}, 0}; }

 private:
  Socket socket_;
  std::size_t max_length_ = 0;
  std::string output_;
  std::size_t written_ = 0;  // Of `output_`.
  std::string input_;
  std::size_t consumed_ = 0;  // Of `input_`.
  std::error_code error_;
};

}  // namespace colligo::control
