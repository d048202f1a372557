#include "util/descriptor.hpp"

#include <fmt/core.h>
#include <sys/socket.h>

#include <cerrno>
#include <colligo/error.hpp>
#include <system_error>

namespace colligo {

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
