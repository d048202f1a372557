#pragma once

#include <unistd.h>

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

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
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
