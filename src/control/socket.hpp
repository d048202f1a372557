#pragma once

#include <colligo/common.hpp>
#include <functional>
#include <utility>

namespace colligo::control {

/// Owns a socket. A forked child closes its copy at once, so that the connection ends when this process does.
class Socket {
 public:
  Socket() = default;
  /// Calls `open` and owns the descriptor that it returns. Empty, with errno set, if that is negative.
  explicit Socket(const std::function<int()>& open);
  Socket(Socket&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Socket& operator=(Socket other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Socket();

  /// A non-blocking stream socket of `family`.
  static Socket stream(int family);

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

  void set(int level, int option, int value) const;

  /// Enables TCP keepalive probes every second. The kernel ends the connection, or the attempt to make it, within
  /// `limit` of the other host's last answer. That host's kernel answers the probes, so a stopped or busy process does
  /// not time out.
  void expect_answers(Duration limit) const;
  /// The time since the other end last acknowledged anything.
  Duration silence() const;
  /// Whether the latest keepalive probe went unanswered.
  bool has_missed_probes() const;
  /// Undoes `expect_answers`, whose timeout would also end a connection on which the receiver is merely slow.
  void extend_timeout() const;

 private:
  int fd_ = -1;
};

}  // namespace colligo::control
