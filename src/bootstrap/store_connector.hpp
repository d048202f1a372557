#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bootstrap/backoff.hpp"
#include "bootstrap/client.hpp"
#include "bootstrap/store_address.hpp"

namespace colligo::bootstrap {

/// Tries all of a store address's addresses side by side, again and again, until the job's store answers at one. So an
/// address that swallows packets, or a stranger who says nothing, holds up no other.
class StoreConnector {
 public:
  struct Admission {
    std::unique_ptr<Client> client;
    control::Endpoint endpoint;
  };

  /// Claims `rank`, or none with -1.
  StoreConnector(const StoreAddress& store_address, int rank);

  /// Works for at most `slice`. Throws if the store refuses this process.
  std::optional<Admission> advance(Duration slice);

  /// Whether every address has failed at least once.
  bool tried_all() const;
  /// Whether a server that has been listening all along would have been found by now.
  bool hopeless() const;
  /// Whether the store address's names have led to no address for longer than a new name takes to spread.
  bool nameless() const;
  /// Whether the store was found, but told us to come back.
  bool put_off() const { return put_off_; }
  /// Each address, and why it failed.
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
  std::optional<Deadline> exhaustion_;  // Until when the server's lack of descriptors may yet pass.
};

}  // namespace colligo::bootstrap
