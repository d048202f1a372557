#include "rendezvous/socket_store.hpp"

#include <fmt/core.h>
#include <sys/syscall.h>

#include <array>
#include <cerrno>
#include <colligo/error.hpp>
#include <system_error>
#include <tuple>

#include "base/settings.hpp"
#include "rendezvous/backoff.hpp"
#include "rendezvous/client.hpp"
#include "rendezvous/server.hpp"

namespace colligo::rendezvous {
namespace {

using namespace std::chrono_literals;
using wire::Message;
using wire::Verb;

class SocketStore final : public Store {
 public:
  struct Parts {
    std::string name;
    std::string address;
    std::vector<int> culprits;  // Whom to blame for losing the server.
    std::unique_ptr<Client> client;
    std::unique_ptr<Server> server{};
  };

  explicit SocketStore(Parts parts) : parts_(std::make_unique<Parts>(std::move(parts))) {}
  ~SocketStore() override {
    // A child has neither the server's thread nor the right to end the parent's connections.
    if (origin_.forked()) std::ignore = parts_.release();
  }

  void set(const std::string& key, const std::string& value, Duration timeout) override {
    check_request(origin_, key, value);
    change({.verb = Verb::set, .key = key, .value = value}, timeout);
  }

  std::int64_t add(const std::string& key, std::int64_t amount, Duration timeout) override {
    check_request(origin_, key);
    return change({.verb = Verb::add, .number = amount, .key = key}, timeout);
  }

  std::string get(const std::string& key, Duration timeout) override {
    auto value = look(Verb::get, key, timeout);
    if (!value) throw_key_not_set(key, timeout);
    return std::move(*value);
  }

  bool wait(const std::string& key, Duration timeout) override { return look(Verb::wait, key, timeout).has_value(); }

  std::string address() const override { return parts_->address; }

 private:
  std::int64_t change(Message request, Duration timeout) {
    const auto reply = ask(std::move(request), timeout);
    if (!reply) {
      throw Timeout(fmt::format("{} did not answer within {:g} s", parts_->name, seconds(timeout)), parts_->culprits);
    }
    if (reply->verb == Verb::refused) throw InvalidArgument(reply->value);
    return reply->number;
  }

  std::optional<std::string> look(Verb verb, const std::string& key, Duration timeout) {
    check_request(origin_, key);
    auto reply = ask({.verb = verb, .number = timeout.count(), .key = key}, timeout);
    if (!reply || reply->verb != Verb::done) return std::nullopt;
    return std::move(reply->value);
  }

  std::optional<Message> ask(Message request, Duration timeout) {
    try {
      return parts_->client->ask(std::move(request), access_deadline(timeout));
    } catch (const Client::Closed&) {
      throw PeerLost(fmt::format("lost {}: its process has ended or closed it", parts_->name), parts_->culprits);
    } catch (const wire::Garbage&) {
      throw Error(fmt::format("{} sent a malformed reply", parts_->name), parts_->culprits);
    }
  }

  Origin origin_;
  std::unique_ptr<Parts> parts_;
};

std::string last_failure() { return std::generic_category().message(errno); }

/// Listens on the first of the venue's addresses that this host has. Returns nothing if that one is in use.
Descriptor listen_at(const Venue& venue) {
  std::string failure;
  for (const Endpoint& endpoint : venue.endpoints) {
    Descriptor socket = endpoint.bind();
    if (socket && listen(socket.get(), SOMAXCONN) == 0) return socket;
    if (errno == EADDRINUSE) return {};
    failure = last_failure();
  }
  throw InvalidArgument(fmt::format("cannot serve {}: {}", venue.name, failure));
}

[[noreturn]] void throw_in_use(const Venue& venue) {
  throw Error(fmt::format("cannot serve {}: the address is already in use", venue.name));
}

std::shared_ptr<Store> serve(const Venue& venue, Descriptor listener, int ranks) {
  std::array<int, 2> ends{};
  checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()), "open a socket");
  Descriptor near(ends[0]);
  Descriptor far(ends[1]);
  // The store of one init is soon closed to newcomers, so it has no address to tell.
  std::string address = listener && ranks == 0 ? Endpoint::bound_to(listener).text() : "";
  auto client = std::make_unique<Client>(std::move(near));
  auto server = std::make_unique<Server>(Server::Options{std::move(listener), std::move(far), venue.token, ranks});
  client->ask({}, Deadline(0s));
  return std::make_shared<SocketStore>(
      SocketStore::Parts{venue.name, std::move(address), {}, std::move(client), std::move(server)});
}

/// Attempts to get into a store that another process serves.
class Visitor {
 public:
  Visitor(const Venue& venue, int rank, Duration timeout, std::function<bool()> interrupted)
      : venue_(venue), rank_(rank), timeout_(timeout), deadline_(timeout), interrupted_(std::move(interrupted)) {
    if (rank >= 0) culprits_ = {0};
  }

  /// Tries each address once. Returns nothing if the store is not there yet, or has not answered by `limit`.
  std::shared_ptr<Store> knock(const Deadline& limit) {
    unreachable_ = true;
    for (const Endpoint& endpoint : venue_.endpoints) {
      Descriptor socket = endpoint.connect(Deadline(std::min<Duration>(limit.left(), 1s)));
      if (!socket) {
        unreachable_ = unreachable_ && errno == ECONNREFUSED;
        obstacle_ = last_failure();
        continue;
      }
      unreachable_ = false;
      if (peer_is_other_user(socket)) throw Error(fmt::format("another user holds the place of {}", venue_.name));
      auto client = std::make_unique<Client>(std::move(socket));
      if (greet(*client, limit)) {
        return std::make_shared<SocketStore>(
            SocketStore::Parts{venue_.name, rank_ < 0 ? endpoint.text() : "", culprits_, std::move(client)});
      }
    }
    return nullptr;
  }
  std::shared_ptr<Store> knock() { return knock(access_deadline(deadline_.left())); }

  /// Between attempts. Throws once there are to be no more.
  void pause() {
    check_interrupt();
    if (deadline_.passed()) {
      throw Timeout(fmt::format("{} did not appear within {:g} s: {}", venue_.name, seconds(timeout_), obstacle_),
                    culprits_);
    }
    backoff_.pause(deadline_);
  }

  /// Whether the last attempt found nobody listening, and whether any found a store that told us to come back.
  bool unreachable() const { return unreachable_; }
  bool put_off() const { return put_off_; }

 private:
  bool greet(Client& client, const Deadline& limit) {
    try {
      const std::string claimant = fmt::format("{}/{}", host_name(), syscall(SYS_gettid));
      const auto id = client.post({.number = rank_, .key = venue_.token, .value = claimant}, limit);
      std::optional<Message> reply;
      while (!(reply = client.collect(id, Deadline(20ms))) && !limit.passed()) check_interrupt();
      if (!reply) {
        obstacle_ = "something listens there but does not answer";
        return false;
      }
      if (reply->verb == Verb::done) return true;
      if (reply->verb == Verb::refused) {
        throw InvalidArgument(fmt::format("{} refused this process: {}", venue_.name, reply->value));
      }
      if (reply->verb != Verb::not_yet) throw wire::Garbage();
      put_off_ = true;
      obstacle_ = "rank 0 is still in an earlier init";
    } catch (const Client::Closed&) {
      obstacle_ = "the connection was closed";
    } catch (const wire::Garbage&) {
      throw Error(fmt::format("another program holds the place of {}", venue_.name));
    }
    return false;
  }

  void check_interrupt() const {
    if (interrupted_ && interrupted_()) throw Aborted(fmt::format("interrupted while waiting for {}", venue_.name));
  }

  const Venue& venue_;
  int rank_;
  Duration timeout_;
  Deadline deadline_;
  std::function<bool()> interrupted_;
  std::vector<int> culprits_;
  Backoff backoff_;
  std::string obstacle_;
  bool unreachable_ = false;
  bool put_off_ = false;
};

std::shared_ptr<Store> wait_for(Visitor visitor) {
  for (;; visitor.pause()) {
    if (auto store = visitor.knock()) return store;
  }
}

}  // namespace

Venue tcp_venue(const std::string& address, int port, std::string token, bool serving) {
  const int lowest = serving ? 0 : 1;
  if (port < lowest || port > 65535) {
    throw InvalidArgument(fmt::format("the store's port must be from {} to 65535, not {}", lowest, port));
  }
  if (token.size() > max_key_bytes) {
    throw InvalidArgument(fmt::format("a token may have {} bytes, not {}", max_key_bytes, token.size()));
  }
  return {Endpoint::resolve(address, port), fmt::format("the store at {}:{}", address, port), std::move(token)};
}

Venue launchers_venue(const std::string& address, const std::string& token) {
  const auto colon = address.rfind(':');
  const auto port = colon == std::string::npos ? std::nullopt : parse_integer<int>(address.substr(colon + 1));
  if (!port) throw InvalidArgument(fmt::format("{} must be ADDRESS:PORT, not \"{}\"", settings::store, address));
  Venue venue = tcp_venue(address.substr(0, colon), *port, token);
  venue.name = fmt::format("the store of `colligo run` at {}", address);
  return venue;
}

std::shared_ptr<Store> private_store() { return serve({{}, "this process's store", {}}, {}, 0); }

std::shared_ptr<Store> join(const Venue& venue, Duration timeout, const std::function<bool()>& interrupted) {
  for (Visitor visitor(venue, -1, timeout, interrupted);; visitor.pause()) {
    if (auto store = visitor.knock()) return store;
    if (visitor.unreachable()) throw PeerLost(fmt::format("{} is gone", venue.name));
  }
}

std::shared_ptr<Store> meet(const Venue& venue, int rank, int size, Duration timeout,
                            const std::function<bool()>& interrupted) {
  Visitor visitor(venue, rank, timeout, interrupted);
  if (rank != 0) return wait_for(std::move(visitor));
  // Whatever holds the address may be a twin, or about to let go. If it is neither, waiting long will not help.
  for (const Deadline patience(std::min<Duration>(timeout, 3s));; visitor.pause()) {
    if (Descriptor listener = listen_at(venue)) return serve(venue, std::move(listener), size);
    if (auto store = visitor.put_off() ? visitor.knock() : visitor.knock(patience)) return store;
    if (patience.passed() && !visitor.put_off()) throw_in_use(venue);
  }
}

}  // namespace colligo::rendezvous

namespace colligo {

std::shared_ptr<Store> tcp_store(const TcpStoreOptions& options) {
  using namespace rendezvous;
  const std::string token = options.token.empty() ? settings::read(settings::token).value_or("") : options.token;
  const Venue venue = tcp_venue(options.address, options.port, token, options.serve);
  if (!options.serve) return wait_for({venue, -1, options.timeout, {}});
  Descriptor listener = listen_at(venue);
  if (!listener) throw_in_use(venue);
  return serve(venue, std::move(listener), 0);
}

}  // namespace colligo
