#include "control/auth_acceptor.hpp"

#include <sys/eventfd.h>

#include <cerrno>

#include "control/endpoint.hpp"

namespace colligo::control {

AuthAcceptor::AuthAcceptor(Strand& strand, Socket listener, Options options)
    : strand_(strand), options_(std::move(options)) {
  hold_spare();
  add_listener(std::move(listener));
}

void AuthAcceptor::add_listener(Socket listener) {
  Listener& added = listeners_.emplace_back(Listener{std::move(listener)});
  added.event = Event(strand_, [this, &added] { accept_some(added); });
  added.event.watch(added.socket.get(), POLLIN);
}

void AuthAcceptor::close() {
  for (auto& [socket, event] : listeners_) {  // They stay in the list, since `accept_some` may be running.
    event = {};
    if (socket) shutdown(socket.get(), SHUT_RDWR);  // Stops listening even if a new child still has a copy.
    socket = {};
  }
  spare_ = {};
  clients_.clear();
}

void AuthAcceptor::accept_some(Listener& listener) {
  auto& [socket, event] = listener;
  event.watch(socket.get(), POLLIN);
  // The batch is bounded, so that a flood does not hold up the other events.
  for (int count = 0; count < 32 && socket && await(socket, POLLIN, Deadline({})); ++count) {
    if (accept_one(socket)) continue;
    event.unwatch();
    return event.schedule(std::chrono::milliseconds(2));
  }
}

/// Accepts one connection and starts its handshake. Returns false if accepting should pause.
bool AuthAcceptor::accept_one(const Socket& listener) {
  if (clients_.size() >= max_clients_ && !make_room()) return false;
  hold_spare();
  Socket socket = accept(listener);
  if (!socket && lacks_descriptors(last_error())) return clients_.empty() ? reject(listener) : make_room();
  if (!socket) return errno == ECONNABORTED;
  if (peer_is_other_user(socket)) return true;
  if (!options_.handshake_config) {
    options_.on_accept(std::move(socket), {});
    return true;
  }
  const int fd = socket.get();
  const auto client = clients_.insert(clients_.end(), {std::move(socket), {fd, *options_.handshake_config}});
  client->event = Event(strand_, [this, client] { advance(client); });
  client->event.watch(fd, POLLIN);
  advance(client);
  return true;
}

Socket AuthAcceptor::accept(const Socket& listener) {
  return Socket([&] { return Descriptor(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)); });
}

/// With no descriptor left, closes `spare_` to accept one client, tells it so and disconnects it. Left in the listen
/// backlog, the client would wait for ever and never learn why.
bool AuthAcceptor::reject(const Socket& listener) {
  if (!options_.handshake_config) return false;
  exhausted_ = true;
  spare_ = {};
  if (const Socket socket = accept(listener)) ServerHandshake::report_exhaustion(socket.get());
  hold_spare();
  return false;
}

void AuthAcceptor::hold_spare() {
  if (!spare_ && options_.handshake_config) spare_ = Descriptor(eventfd(0, EFD_CLOEXEC));
}

bool AuthAcceptor::make_room() {
  auto client = std::ranges::find_if(clients_, [](const PendingClient& one) { return !one.handshake.sent_hello(); });
  // After a key exchange a client is almost surely genuine, and only slow. Evicted, it would come back for another, and
  // on an overloaded host none would ever finish.
  const auto is_overdue = [now = Clock::now()](const PendingClient& one) {
    return now - one.accepted >= std::chrono::milliseconds(one.handshake.exchanged_keys() ? 5000 : 100);
  };
  if (client == clients_.end()) client = std::ranges::find_if(clients_, is_overdue);
  if (client == clients_.end()) return false;
  clients_.erase(client);
  return true;
}

void AuthAcceptor::advance(std::list<PendingClient>::iterator pending) {
  // A busy server's clients give up and try again. Key exchanges for those that have gone would keep it busy for ever.
  const bool gone = await(pending->socket, POLLRDHUP, Deadline({}));
  const ServerHandshake::Outcome outcome = gone ? ServerHandshake::Outcome::failed : pending->handshake.advance();
  if (outcome == ServerHandshake::Outcome::pending) return;
  pending->event = {};
  PendingClient client = std::move(*pending);
  clients_.erase(pending);
  if (outcome == ServerHandshake::Outcome::failed) return;
  const std::string note = client.handshake.note();
  if (!options_.is_expected(note)) return client.handshake.defer();
  if (!client.handshake.admit()) return;
  client.socket.use_tls(client.handshake.take_tls());
  options_.on_accept(std::move(client.socket), note);
}

}  // namespace colligo::control
