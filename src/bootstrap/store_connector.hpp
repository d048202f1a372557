#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bootstrap/backoff.hpp"
#include "bootstrap/client.hpp"
#include "bootstrap/store_address.hpp"

namespace colligo::bootstrap {

/// Connects to all endpoints of a `StoreAddress` in parallel, and retries until the job's store answers at one. An
/// address that drops packets, or an unrelated server that stays silent, therefore does not delay the others.
class StoreConnector {
 public:
  struct Admission {
    std::unique_ptr<Client> client;
    control::Endpoint endpoint;
  };

  /// Identifies itself to the server as `rank`, or with -1 as no rank.
  StoreConnector(const StoreAddress& store_address, int rank);

  /// Makes progress for at most `slice`, and returns the connection once admitted. Throws if the store refuses this
  /// process.
  std::optional<Admission> advance(Duration slice);

  /// Whether every address has failed at least once.
  bool tried_all() const;
  /// Whether every address has failed in a way that rules out a server which was already listening.
  bool hopeless() const;
  /// Whether no host name has resolved, for longer than a new DNS name takes to propagate.
  bool nameless() const;
  /// Whether the store was found, but asked this client to retry later.
  bool put_off() const { return put_off_; }
  /// Lists each address and why it failed, for an error message.
  std::string account() const;

 private:
  struct Route {
    control::Endpoint endpoint;
    Clock::time_point due;  // When to dial, or while connecting, when to give up.
    Descriptor socket{};
    std::optional<control::ClientHandshake> call{};  // Once the socket is connected.
    std::string failure{};
    bool dead_end = false;
  };

  void resolve();
  void add_route(const control::Endpoint& endpoint);
  void dial(Route& route);
  void greet(Route& route);
  bool admitted(Route& route);
  void fail(Route& route, std::string why, bool dead_end);
  void fail(Route& route, int code);

  const StoreAddress& store_address_;
  control::HandshakeConfig handshake_config_ = store_address_.handshake_config();
  int rank_;
  Clock::time_point start_ = Clock::now();
  Backoff backoff_;
  std::vector<Route> routes_;
  std::vector<std::string> unresolved_;
  Deadline next_lookup_{Duration::zero()};
  bool put_off_ = false;
  // Set when the server first reports that it is out of descriptors. Retries end at this deadline.
  std::optional<Deadline> exhaustion_;
};

}  // namespace colligo::bootstrap
