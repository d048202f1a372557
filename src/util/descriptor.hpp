#pragma once

#include <unistd.h>

#include <array>
#include <string_view>
#include <utility>

namespace colligo {

/// Throws an Error that says what could not be done and gives errno's reason.
[[noreturn]] void throw_errno(std::string_view action);

/// Passes on the result of a system call, unless it reports failure.
template <class Result>
Result checked(Result result, std::string_view action) {
  if (result < 0) throw_errno(action);
  return result;
}

/// Whether the other end of a Unix socket is this user's.
bool is_same_user(int socket);

/// Returns the newly opened `fd`, or moves it if it is 0, 1 or 2. It gets those numbers in a program that has closed a
/// standard stream, and whatever is printed would then be written into it. Returns -1 and sets errno on failure.
int above_standard_streams(int fd);

/// Occupies the closed standard streams while it lives, so that no new descriptor gets their numbers even briefly.
/// Reading or writing them still fails with EBADF.
class StandardStreamsGuard {
 public:
  StandardStreamsGuard();
  StandardStreamsGuard(const StandardStreamsGuard&) = delete;
  ~StandardStreamsGuard();

 private:
  std::array<bool, STDERR_FILENO + 1> occupied_{};
};

/// Owns a file descriptor, whose number is never that of a standard stream.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(above_standard_streams(fd)) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() {
    if (fd_ >= 0) ::close(fd_);
  }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

}  // namespace colligo
