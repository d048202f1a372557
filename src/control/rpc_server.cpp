#include "control/rpc_server.hpp"

#include "control/endpoint.hpp"

namespace colligo::control {

RpcServer::RpcServer(const std::string& name, Handlers handlers)
    : handlers_(std::move(handlers)), tidy_(strand_, [this] { tidy_.schedule(handlers_.tidy()); }) {
  Socket listener([&] { return Endpoint::abstract(name).listen(); });
  checked(listener.get(), "listen on a Unix socket");
  const auto on_accept = [this](Socket socket, const std::string&) { admit(std::move(socket)); };
  const std::lock_guard lock(strand_);
  acceptor_.emplace(strand_, std::move(listener), AuthAcceptor::Options{std::nullopt, on_accept});
}

void RpcServer::accept_from(std::shared_ptr<ConnectionManager::AcceptQueue> accept_queue) {
  const std::lock_guard lock(strand_);
  accept_queue_ = std::move(accept_queue);
  arrivals_ = Event(strand_, [this] {
    for (ConnectionManager::Arrival& arrival : accept_queue_->take()) admit(std::move(arrival.socket));
  });
  arrivals_.watch(accept_queue_->descriptor(), POLLIN);
}

void RpcServer::admit(Socket socket) {
  const auto client = clients_.insert(clients_.end(), {{std::move(socket), max_request}});
  const auto advance = [this, client] {
    clients_.splice(clients_.end(), clients_, client);
    if (serve(*client)) clients_.erase(client);
  };
  client->event = Event(strand_, advance);
  advance();
  if (clients_.size() > max_clients) clients_.pop_front();
}

/// Answers requests until none is left or the socket is full. Returns whether the connection is finished.
bool RpcServer::serve(Client& client) try {
  FramedSocket& socket = client.socket;
  while (socket.flush()) {
    const auto request = socket.receive();
    if (!request) break;
    const auto response = handlers_.answer(*request);
    wake_up();
    if (!response) return true;
    socket.send(*response);
  }
  if (socket.error()) return true;
  client.event.watch(socket.socket().get(), socket.sending() ? POLLOUT : POLLIN);
  return false;
} catch (const std::exception&) {
  return true;  // Drops the client. Memory or descriptors ran out, and may be available when it retries.
}

}  // namespace colligo::control
