// A connection that carries one question and its answer, each as a 32-bit length and then its bytes.
#pragma once

#include <poll.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "control/socket.hpp"

namespace colligo::control {

/// The connection manager's key for RPC connections.
inline constexpr std::uint64_t rpc_key = 1;

/// Listens on an abstract Unix socket.
Socket listen_locally(const std::string& name);

/// Empty, with errno set, unless a process of this user listens there and has room.
Socket connect_locally(const std::string& name);

/// One end of such a connection. It never waits.
class RpcConnection {
 public:
  RpcConnection(Socket socket, std::size_t max_heard) : socket_(std::move(socket)), max_heard_(max_heard) {}

  void say(std::string_view message);
  /// Writes what is left to say, and returns whether that is all out.
  bool flush();
  /// The other end's message, once it is whole.
  std::optional<std::string_view> listen();

  /// The connection has ended, or the message is too long.
  bool broken() const { return broken_; }
  /// What to sleep on.
  pollfd interest() const { return {socket_.get(), said_ < saying_.size() ? short{POLLOUT} : short{POLLIN}, 0}; }

 private:
  Socket socket_;
  std::size_t max_heard_;
  std::string saying_;
  std::size_t said_ = 0;
  std::string heard_;
  bool broken_ = false;
};

}  // namespace colligo::control
