#pragma once

#include <functional>
#include <list>

#include "control/auth_acceptor.hpp"
#include "control/connection_manager.hpp"
#include "control/framed_socket.hpp"

namespace colligo::control {

/// Answers each connection's requests in order. It runs on the control thread, so it responds whatever the program is
/// doing. It serves this user's processes on this host through a Unix socket, and other hosts through the connection
/// manager. Thread-safe.
class RpcServer {
 public:
  static constexpr std::size_t max_request = 512 << 10;
  /// Beyond this the client that has been idle longest is dropped. It reconnects when it has another request.
  static constexpr std::size_t max_clients = 64;

  struct Handlers {
    /// Returns the response to a request, or nullopt if the request is invalid.
    std::function<std::optional<std::string>(std::string_view)> answer;
    /// Does periodic work. Returns the longest time until its next call, which also follows each request.
    std::function<Duration()> tidy;
  };

  /// `name` is that of an abstract Unix socket.
  RpcServer(const std::string& name, Handlers handlers);
  ~RpcServer() { strand_.stop(); }

  /// From now on, also serves the connections that arrive at `accept_queue`. Called once.
  void accept_from(std::shared_ptr<ConnectionManager::AcceptQueue> accept_queue);

  /// Has `Handlers::tidy` called soon. Takes no lock.
  void wake_up() const { tidy_.notify(); }

 private:
  struct Client {
    FramedSocket socket;
    Event event{};
  };

  void admit(Socket socket);
  bool serve(Client& client);

  Strand strand_;
  Handlers handlers_;
  std::list<Client> clients_;  // The most recently active is last.
  std::shared_ptr<ConnectionManager::AcceptQueue> accept_queue_;
  Event arrivals_;
  Event tidy_;
  std::optional<AuthAcceptor> acceptor_;
};

}  // namespace colligo::control
