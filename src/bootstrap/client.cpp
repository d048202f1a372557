#include "bootstrap/client.hpp"

#include <mutex>

namespace colligo::bootstrap {

Client::Client(control::Socket socket)
    : socket_(std::move(socket), wire::max_message_bytes), event_(strand_, [this] { advance(); }) {}

std::optional<wire::Message> Client::ask(wire::Message request, const Deadline& deadline) {
  const std::lock_guard lock(strand_);
  // Waits for earlier requests to be sent, so that they do not pile up while the server is stopped.
  if (!strand_.wait(deadline, [this] { return !socket_.sending() || socket_.error(); })) return std::nullopt;
  if (socket_.error()) throw std::system_error(socket_.error());
  request.id = next_id_++;
  const auto slot = awaited_.try_emplace(request.id).first;
  socket_.send(pack(request));
  event_.watch(socket_.interest());
  if (!strand_.wait(deadline, [&] { return slot->second || socket_.error(); })) {
    advance();        // If this process was suspended, the reply may be there but unread.
    event_.notify();  // Wakes the threads whose replies came with it.
  }
  auto reply = std::move(awaited_.extract(slot).mapped());
  if (!reply && socket_.error()) throw std::system_error(socket_.error());
  return reply;
}

void Client::advance() {
  socket_.flush();
  while (auto reply = socket_.receive<wire::Message>()) {
    if (const auto slot = awaited_.find(reply->id); slot != awaited_.end()) slot->second = std::move(reply);
  }
  socket_.error() ? event_.unwatch() : event_.watch(socket_.interest());
}

}  // namespace colligo::bootstrap
