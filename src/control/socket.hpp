#pragma once

#include <colligo/common.hpp>
#include <functional>
#include <utility>

namespace colligo::control {

/// Owns a socket that a forked child does not keep, so that it closes when this process ends.
class Socket {
 public:
  Socket() = default;
  /// Takes what `open` returns. Empty, with errno set, if that is negative.
  explicit Socket(const std::function<int()>& open);
  Socket(Socket&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Socket& operator=(Socket other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Socket();

  /// A non-blocking TCP socket.
  static Socket stream(int family);

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

  void set(int level, int option, int value) const;

  /// Has the kernel probe the other host every second, and end the connection, or the attempt to make it, within
  /// `limit` of its last answer. The other kernel answers, so a stopped or busy process raises no alarm.
  void expect_answers(Duration limit) const;
  /// The time since the other end last acknowledged anything.
  Duration silence() const;
  /// Whether the latest of those probes went unanswered.
  bool has_missed_probes() const;
  /// Undoes that. A connection on which the receiver is merely slow must not end.
  void be_patient() const;

 private:
  int fd_ = -1;
};

}  // namespace colligo::control
