#include "control/rpc_connection.hpp"

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>

#include "util/descriptor.hpp"

namespace colligo::control {
namespace {

/// Calls `how`, which is `bind` or `connect`, with the abstract Unix address `name`.
int attach(decltype(connect)* how, const Socket& socket, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  // The leading zero byte of `sun_path` makes the address abstract.
  const std::size_t length = 1 + name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return how(socket.get(), reinterpret_cast<const sockaddr*>(&address), offsetof(sockaddr_un, sun_path) + length);
}

}  // namespace

Socket listen_locally(const std::string& name) {
  Socket listener = Socket::stream(AF_UNIX);
  checked(listener.get(), "open a Unix socket");
  checked(attach(bind, listener, name), "bind a Unix socket");
  checked(listen(listener.get(), SOMAXCONN), "listen on a Unix socket");
  return listener;
}

Socket connect_locally(const std::string& name) {
  Socket socket = Socket::stream(AF_UNIX);
  if (!socket) return {};
  const int error = attach(connect, socket, name) != 0 ? errno : is_same_user(socket.get()) ? 0 : EACCES;
  if (error != 0) socket = {};
  errno = error;
  return socket;
}

void RpcConnection::say(std::string_view message) {
  const auto length = static_cast<std::uint32_t>(message.size());
  saying_.append(reinterpret_cast<const char*>(&length), sizeof length).append(message);
}

bool RpcConnection::flush() {
  while (said_ < saying_.size()) {
    const ssize_t count = send(socket_.get(), saying_.data() + said_, saying_.size() - said_, MSG_NOSIGNAL);
    if (count < 0) {
      broken_ = broken_ || errno != EAGAIN;
      return false;
    }
    said_ += count;
  }
  return true;
}

std::optional<std::string_view> RpcConnection::listen() {
  for (std::array<char, 16 << 10> more; !broken_;) {
    std::uint32_t length = 0;
    if (heard_.size() >= sizeof length) std::memcpy(&length, heard_.data(), sizeof length);
    if (heard_.size() >= sizeof length + length) return std::string_view(heard_).substr(sizeof length, length);
    const ssize_t count = length <= max_heard_ ? recv(socket_.get(), more.data(), more.size(), 0) : 0;
    if (count < 0 && errno == EAGAIN) break;
    broken_ = count <= 0;
    if (count > 0) heard_.append(more.data(), count);
  }
  return std::nullopt;
}

}  // namespace colligo::control
