#include "bootstrap/server.hpp"

#include <colligo/batch_store.hpp>
#include <colligo/error.hpp>
#include <mutex>

namespace colligo::bootstrap {
namespace {

using wire::Message;
using wire::Verb;

constexpr std::size_t max_unanswered = 4096;  // Per connection: waits in progress, and replies not yet sent.
constexpr int requests_per_action = 64;       // So that a busy client does not hold up the other events.
constexpr std::size_t max_short_value = 4 << 10;

}  // namespace

Server::Server(Options options) : ranks_(options.ranks) {
  const std::lock_guard lock(strand_);
  adopt(std::move(options.owner));
  if (!options.listener) return;
  const auto on_accept = [this](control::Socket socket, const std::string&) { adopt(std::move(socket)); };
  acceptor_.emplace(strand_, std::move(options.listener),
                    control::AuthAcceptor::Options{std::move(options.handshake_config), on_accept,
                                                   std::bind_front(&Server::is_expected, this)});
  if (options.unix_listener) acceptor_->add_listener(std::move(options.unix_listener));
}

Server::~Server() {
  std::unique_lock lock(strand_);
  acceptor_.reset();
  closing_ = true;
  const auto is_sending = [](const Peer& peer) { return peer.socket.sending(); };
  strand_.wait(Deadline(std::chrono::seconds(1)),
               [&] { return due_.empty() && std::ranges::none_of(peers_, is_sending); });
  lock.unlock();
  strand_.stop();
}

bool Server::is_expected(const std::string& note) {
  // A client that has connected before is in a new init, because its first one failed. It must wait for rank 0's next
  // server.
  if (ranks_ > 0 && !notes_.insert(note).second) return false;
  const int rank = parse_integer<int>(note.substr(0, note.find(' '))).value_or(-1);
  if (rank > 0 && rank < ranks_) arrived_.insert(rank);
  // Closes before the last rank is admitted, so that no rank can finish this init and reach this server from its next.
  if (std::ssize(arrived_) + 1 == ranks_) acceptor_->close();
  return true;
}

void Server::adopt(control::Socket socket) {
  const auto peer = peers_.insert(peers_.end(), {{std::move(socket), wire::max_message_bytes}});
  peer->event = control::Event(strand_, [this, peer] {
    if (serve(*peer)) return;
    if (peer->waits > 0) std::erase_if(waiters_, [&](const auto& entry) { return entry.second.peer == &*peer; });
    peers_.erase(peer);
  });
  flush(*peer);
}

/// Sends queued replies, and answers the requests that have arrived. Returns false if `peer` is to be dropped.
bool Server::serve(Peer& peer) try {
  flush(peer);
  if (closing_) return peer.socket.sending() || (peer.waits > 0 && !due_.empty());
  for (int count = 0; count < requests_per_action; ++count) {
    auto request = peer.socket.receive<Message>();
    if (!request) return !peer.socket.error();
    check_wire(peer.waits + peer.replies.size() < max_unanswered);
    check_wire(request->verb <= Verb::wait || request->verb == Verb::get_all);
    check_wire(request->key.size() <= max_key_bytes && request->value.size() <= max_value_bytes);
    answer(peer, *request);
  }
  peer.event.notify();
  return true;
} catch (const std::exception&) {
  return false;  // A bad request, or out of memory.
}

void Server::answer(Peer& peer, Message& request) {
  const Value value = value_of(request.key);
  if (request.verb == Verb::set) {
    put(request.key, std::move(request.value));
    reply(peer, {request.id});
  } else if (request.verb == Verb::add) {
    try {
      const std::int64_t sum = counter_plus(request.key, value ? std::string_view(*value) : "0", request.number);
      put(request.key, std::to_string(sum));
      reply(peer, {request.id, Verb::done, sum});
    } catch (const InvalidArgument& error) {
      reply(peer, {request.id, Verb::refused, 0, std::make_shared<const std::string>(error.what())});
    }
  } else if (request.verb == Verb::get_all) {
    reply(peer, {request.id, Verb::done, 0, std::make_shared<const std::string>(values_of(request.value))});
  } else if (value) {
    reply(peer, {request.id, Verb::done, 0, request.verb == Verb::get ? value : nullptr});
  } else {
    const auto waiter = waiters_.emplace(request.key, Waiter{&peer, request.id, request.verb == Verb::get});
    ++peer.waits;
    waiter->second.timeout = control::Event(strand_, [this, waiter] { end_wait(waiter, value_of(waiter->first)); });
    waiter->second.timeout.schedule(Duration(request.number));
  }
}

Server::Value Server::value_of(const std::string& key) const {
  const auto entry = data_.find(key);
  return entry == data_.end() ? nullptr : entry->second;
}

/// Returns the packed values of the first keys: as many as fit in a message, and at least one.
std::string Server::values_of(const std::string& packed_keys) const {
  serialize::Reader keys{packed_keys};
  StoreValues values;
  for (std::size_t left = keys.next<std::size_t>(), bytes = 0; left > 0; --left) {
    const Value value = value_of(keys.next<std::string>());
    bytes += wire::max_item_overhead + (value ? value->size() : 0);
    if (bytes > max_value_bytes && !values.empty()) break;
    values.push_back(value ? std::optional(*value) : std::nullopt);
  }
  return pack(values);
}

/// Stores the value, and replies to the clients that wait for `key`. This process may exit as soon as its own client
/// has a reply, but that client reads on the control thread too, and so only after all short replies have been written.
/// Long ones are left to `send_one_long_reply`, for which the destructor waits.
void Server::put(const std::string& key, std::string text) {
  const Value value = data_[key] = std::make_shared<const std::string>(std::move(text));
  for (auto [waiter, end] = waiters_.equal_range(key); waiter != end;) {
    const auto current = waiter++;
    if (!current->second.wants_value || value->size() <= max_short_value) end_wait(current, value);
  }
  if (!waiters_.contains(key)) return;
  due_.push_back(key);
  due_event_.notify();
}

/// Sends one waiter its long value. Copying it for thousands of them in one action would hold up the control thread.
void Server::send_one_long_reply() {
  if (due_.empty()) return;
  if (const auto waiter = waiters_.find(due_.front()); waiter != waiters_.end()) {
    end_wait(waiter, value_of(due_.front()));
  } else {
    due_.pop_front();
  }
  due_event_.notify();
}

/// Replies to a waiter, and forgets it. `value` is null if the wait has timed out.
void Server::end_wait(Waiters::iterator entry, const Value& value) {
  const Waiter waiter = std::move(waiters_.extract(entry).mapped());
  --waiter.peer->waits;
  reply(*waiter.peer, {waiter.id, value ? Verb::done : Verb::not_yet, 0, waiter.wants_value ? value : nullptr});
}

void Server::reply(Peer& peer, Reply message) {
  peer.replies.push_back(std::move(message));
  flush(peer);
}

void Server::flush(Peer& peer) {
  for (; peer.socket.flush() && !peer.replies.empty(); peer.replies.pop_front()) {
    const Reply& next = peer.replies.front();
    peer.socket.send(pack(Message{next.id, next.verb, next.number, {}, next.value ? *next.value : std::string()}));
  }
  peer.event.watch(peer.socket.interest());
}

}  // namespace colligo::bootstrap
