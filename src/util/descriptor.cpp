#include "util/descriptor.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/socket.h>

#include <cerrno>
#include <colligo/error.hpp>
#include <system_error>

namespace colligo {

int above_standard_streams(int fd) {
  if (fd < 0 || fd > STDERR_FILENO) return fd;
  const int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  close(fd);
  if (moved < 0) errno = EMFILE;
  return moved;
}

StandardStreamsGuard::StandardStreamsGuard() {
  for (int stream = 0; stream <= STDERR_FILENO; ++stream) {
    if (fcntl(stream, F_GETFD) >= 0) continue;
    const int fd = open("/", O_PATH | O_CLOEXEC);
    if (fd > STDERR_FILENO) {
      close(fd);  // Another thread has just taken the number.
    } else if (fd >= 0) {
      occupied_.at(fd) = true;
    }
  }
}

StandardStreamsGuard::~StandardStreamsGuard() {
  const int code = errno;
  for (int stream = 0; stream <= STDERR_FILENO; ++stream) {
    // Leave a stream that the program has redirected meanwhile, with dup2.
    if (occupied_.at(stream) && (fcntl(stream, F_GETFL) & O_PATH) != 0) close(stream);
  }
  errno = code;
}

bool is_same_user(int socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid();
}

void throw_errno(std::string_view action) {
  const int code = errno;
  throw Error(fmt::format("cannot {}: {}", action, std::generic_category().message(code)));
}

}  // namespace colligo
