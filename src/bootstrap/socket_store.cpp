#include "bootstrap/socket_store.hpp"

#include <fmt/core.h>

#include <array>
#include <cerrno>
#include <colligo/batch_store.hpp>
#include <colligo/error.hpp>
#include <span>
#include <system_error>
#include <tuple>

#include "bootstrap/backoff.hpp"
#include "bootstrap/client.hpp"
#include "bootstrap/server.hpp"
#include "bootstrap/store_connector.hpp"
#include "util/settings.hpp"

namespace colligo::bootstrap {
namespace {

using namespace std::chrono_literals;
using wire::Message;
using wire::Verb;
using GiveUp = StoreConnector::GiveUp;

class SocketStore final : public BatchStore {
 public:
  struct Parts {
    std::string name;
    std::string address;
    std::vector<int> culprits;  // The ranks that an error names if the server is lost.
    std::unique_ptr<Client> client;
    std::unique_ptr<Server> server{};
  };

  explicit SocketStore(Parts parts) : parts_(std::make_unique<Parts>(std::move(parts))) {}
  ~SocketStore() override {
    // Leaks `parts_` in a forked child, which has neither the parent's control thread nor its sockets.
    if (fork_guard_.forked()) std::ignore = parts_.release();
  }

  void set(const std::string& key, const std::string& value, Duration timeout) override {
    check_request(fork_guard_, key, value);
    demand({.verb = Verb::set, .key = key, .value = value}, timeout);
  }

  std::int64_t add(const std::string& key, std::int64_t amount, Duration timeout) override {
    check_request(fork_guard_, key);
    return demand({.verb = Verb::add, .number = amount, .key = key}, timeout).number;
  }

  std::string get(const std::string& key, Duration timeout) override {
    auto value = look(Verb::get, key, timeout);
    if (!value) throw_key_not_set(key, timeout);
    return std::move(*value);
  }

  bool wait(const std::string& key, Duration timeout) override { return look(Verb::wait, key, timeout).has_value(); }

  StoreValues get_all(const std::vector<std::string>& keys, Duration timeout) override {
    for (const std::string& key : keys) check_request(fork_guard_, key);
    const Deadline deadline(timeout);
    StoreValues values;
    while (values.size() < keys.size()) {
      for (auto& value : read_some(std::span(keys).subspan(values.size()))) {
        // Once a missing key is set, reads on from there: the keys after it may have been set meanwhile too.
        if (!value && !deadline.passed() && wait(keys[values.size()], deadline.left())) break;
        values.push_back(std::move(value));
      }
    }
    return values;
  }

  std::string address() const override { return parts_->address; }

 private:
  /// Makes a request that the server answers at once.
  Message demand(Message request, Duration timeout) {
    auto reply = ask(std::move(request), timeout);
    if (!reply) {
      throw Timeout(fmt::format("{} did not answer within {:g} s", parts_->name, seconds(timeout)), parts_->culprits);
    }
    if (reply->verb == Verb::refused) throw InvalidArgument(reply->value);
    return std::move(*reply);
  }

  /// Returns the present values of the first of `keys`, at least one, with a single request.
  StoreValues read_some(std::span<const std::string> keys) {
    std::vector<std::string> asked;
    for (std::size_t bytes = 0; const std::string& key : keys) {
      bytes += wire::max_item_overhead + key.size();
      if (bytes > max_value_bytes) break;
      asked.push_back(key);
    }
    auto values = unpack<StoreValues>(demand({.verb = Verb::get_all, .value = pack(asked)}, read_limit).value);
    if (!values || values->empty() || values->size() > asked.size()) throw_malformed();
    return std::move(*values);
  }

  [[noreturn]] void throw_malformed() const {
    throw Error(fmt::format("{} sent a malformed reply", parts_->name), parts_->culprits);
  }

  std::optional<std::string> look(Verb verb, const std::string& key, Duration timeout) {
    check_request(fork_guard_, key);
    auto reply = ask({.verb = verb, .number = timeout.count(), .key = key}, timeout);
    if (!reply || reply->verb != Verb::done) return std::nullopt;
    return std::move(reply->value);
  }

  std::optional<Message> ask(Message request, Duration timeout) {
    try {
      return parts_->client->ask(std::move(request), access_deadline(timeout));
    } catch (const std::system_error& error) {
      if (error.code() == std::errc::bad_message) throw_malformed();
      throw PeerLost(fmt::format("lost {}: its process has ended or closed it", parts_->name), parts_->culprits);
    }
  }

  ForkGuard fork_guard_;
  std::unique_ptr<Parts> parts_;
};

/// Listens on the first endpoint of `store_address` that this host has, or on all interfaces at its first port. Returns
/// no descriptor if that address is in use.
Descriptor listen_at(const StoreAddress& store_address) {
  int failure = 0;
  for (const control::Endpoint& endpoint : store_address.ports.empty()
                                               ? store_address.endpoints
                                               : std::vector{control::Endpoint::anywhere(store_address.ports[0])}) {
    if (Descriptor socket = endpoint.listen(); socket || errno == EADDRINUSE) return socket;
    failure = errno;
  }
  throw InvalidArgument(
      fmt::format("cannot serve {}: {}", store_address.name, std::generic_category().message(failure)));
}

[[noreturn]] void throw_in_use(const StoreAddress& store_address) {
  throw Error(fmt::format("cannot serve {}: the address is already in use", store_address.name));
}

Descriptor listen_or_throw(const StoreAddress& store_address) {
  Descriptor listener = listen_at(store_address);
  if (!listener) throw_in_use(store_address);
  return listener;
}

/// Splits `store_address` into one candidate for each of its ports, in order, as reached from the server's own host.
std::vector<StoreAddress> candidates(const StoreAddress& store_address) {
  if (store_address.ports.empty()) return {store_address};
  std::vector<StoreAddress> all;
  all.reserve(store_address.ports.size());
  for (const int port : store_address.ports)
    all.push_back({{}, store_address.name, store_address.token, store_address.job, {control::loopback}, {port}});
  return all;
}

std::vector<int> server_of(int rank) { return rank < 0 ? std::vector<int>() : std::vector{0}; }

std::shared_ptr<Store> store_at(StoreConnector::Result result, const StoreAddress& store_address, int rank) {
  const std::string address = store_address.tcp_address.empty() ? result.endpoint.text() : store_address.tcp_address;
  return std::make_shared<SocketStore>(SocketStore::Parts{store_address.name, rank < 0 ? address : "", server_of(rank),
                                                          std::make_unique<Client>(std::move(result.socket))});
}

[[noreturn]] void throw_late(const StoreConnector::Result& result, const StoreAddress& store_address, int rank,
                             Duration timeout) {
  throw Timeout(
      fmt::format("{} did not appear within {:g} s:{}", store_address.name, seconds(timeout), result.failures),
      server_of(rank));
}

}  // namespace

std::shared_ptr<Store> serve(const StoreAddress& store_address, Descriptor listener, int ranks,
                             Descriptor unix_listener) {
  std::array<int, 2> ends{};
  checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()), "open a socket");
  control::Socket near{Descriptor(ends[0])};
  control::Socket far{Descriptor(ends[1])};
  // A store for a single init soon stops listening, so it reports no address.
  std::string address = listener && ranks == 0 ? control::Endpoint::bound_to(listener).text() : "";
  auto client = std::make_unique<Client>(std::move(near));
  auto server = std::make_unique<Server>(Server::Options{control::Socket(std::move(listener)), std::move(far),
                                                         store_address.handshake_config(), ranks,
                                                         control::Socket(std::move(unix_listener))});
  return std::make_shared<SocketStore>(SocketStore::Parts{
      store_address.name, std::move(address), server_of(ranks > 0 ? 0 : -1), std::move(client), std::move(server)});
}

std::shared_ptr<Store> serve_local_job(const std::string& token) {
  const StoreAddress store_address = tcp_store_address(control::loopback, 0, token, true);
  Descriptor listener = listen_or_throw(store_address);
  // If another user has taken the Unix socket's name, this fails, and the ranks use the port.
  Descriptor unix_listener = launchers_unix_socket(control::Endpoint::bound_to(listener).text()).listen();
  return serve(store_address, std::move(listener), 0, std::move(unix_listener));
}

std::shared_ptr<Store> private_store() { return serve({{}, "this process's store", {}}, {}, 0); }

std::shared_ptr<Store> join(const StoreAddress& store_address, int rank, Duration timeout,
                            const std::function<bool()>& interrupted) {
  auto result = StoreConnector(store_address, rank).connect(timeout, interrupted, GiveUp::if_gone);
  if (result.socket) return store_at(std::move(result), store_address, rank);
  if (!result.gave_up) throw_late(result, store_address, rank, timeout);
  throw PeerLost(
      fmt::format("{} is gone, or cannot be reached from {}:{}", store_address.name, host_name(), result.failures),
      server_of(rank));
}

std::shared_ptr<Store> wait_for(const StoreAddress& store_address, int rank, Duration timeout,
                                const std::function<bool()>& interrupted) {
  auto result = StoreConnector(store_address, rank).connect(timeout, interrupted, GiveUp::if_unresolved);
  if (result.socket) return store_at(std::move(result), store_address, rank);
  if (!result.gave_up) throw_late(result, store_address, rank, timeout);
  throw InvalidArgument(fmt::format("{} cannot be found from {}:{}", store_address.name, host_name(), result.failures));
}

std::shared_ptr<Store> meet(const StoreAddress& store_address, int rank, int size, Duration timeout,
                            const std::function<bool()>& interrupted) {
  if (rank != 0) return wait_for(store_address, rank, timeout, interrupted);
  // Rank 0 serves at the first free candidate address. If one is in use, tries to connect to it: the holder may be a
  // duplicate rank 0 of this job, or an earlier init's server that is about to close. If it is neither, a long wait
  // will not help, so this gives up after `in_use_limit`.
  const Deadline deadline(timeout);
  const Duration in_use_limit = std::min<Duration>(timeout, 3s);
  Deadline in_use_deadline(in_use_limit);
  for (const Backoff backoff;; backoff.pause(deadline)) {
    bool deferred = false;
    for (const StoreAddress& candidate : candidates(store_address)) {
      if (Descriptor listener = listen_at(candidate)) return serve(store_address, std::move(listener), size);
      auto result = StoreConnector(candidate, rank).connect(in_use_limit, interrupted, GiveUp::after_one_round);
      if (result.socket) return store_at(std::move(result), store_address, rank);
      deferred = result.deferred;
      if (deferred && deadline.passed()) throw_late(result, store_address, rank, timeout);
      if (deferred) break;
    }
    if (deferred) in_use_deadline = Deadline(in_use_limit);
    if (!deferred && in_use_deadline.passed()) throw_in_use(store_address);
  }
}

}  // namespace colligo::bootstrap

namespace colligo {

std::shared_ptr<Store> tcp_store(const TcpStoreOptions& options) {
  using namespace bootstrap;
  const std::string token = options.token.empty() ? settings::read(settings::token).value_or("") : options.token;
  const StoreAddress store_address = tcp_store_address(options.address, options.port, token, options.serve);
  if (!options.serve) return wait_for(store_address, -1, options.timeout, {});
  return serve(store_address, listen_or_throw(store_address), 0);
}

}  // namespace colligo
