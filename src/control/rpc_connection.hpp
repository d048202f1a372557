// A connection that carries one request and its response, each as a 32-bit length and then its bytes.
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

/// Connects to an abstract Unix socket. Returns an empty socket, with errno set, unless a process of this user listens
/// there and its backlog has room.
Socket connect_locally(const std::string& name);

/// One end of an RPC connection. No method blocks.
class RpcConnection {
 public:
  RpcConnection(Socket socket, std::size_t max_heard) : socket_(std::move(socket)), max_heard_(max_heard) {}

  void say(std::string_view message);
  /// Sends as much as possible of what `say` queued. Returns true once all is sent.
  bool flush();
  /// Reads what has arrived, and returns the peer's message once it is complete.
  std::optional<std::string_view> listen();

  /// Whether the connection has ended, or the peer's message exceeds `max_heard`.
  bool broken() const { return broken_; }
  /// What to poll for: writability while there is data to send, and otherwise readability.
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
