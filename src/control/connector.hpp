#pragma once

#include <list>
#include <optional>

#include "control/endpoint.hpp"
#include "control/event_loop.hpp"
#include "control/handshake.hpp"
#include "control/socket.hpp"

namespace colligo::control {

/// Makes one authenticated connection, for every client of the control plane. It tries all of the server's addresses,
/// in order with staggered starts, so that one which drops packets or leads to a silent program does not delay the
/// others. At most one attempt at a time goes on after the server's greeting, so the server never admits two.
///
/// Used under the lock of its strand, which is also held during the callbacks.
class Connector {
 public:
  /// One address, and the attempt in progress there.
  struct Route {
    Endpoint endpoint;
    std::error_code error{};  ///< Why the last attempt failed: a system error, or a `ClientHandshake::Outcome`.
    Socket socket{};
    std::optional<ClientHandshake> handshake{};  ///< Set once the socket is connected.
    std::optional<Deadline> connect_deadline{};  ///< Empty until the first attempt.
    Event event{};                               ///< Empty once the route is given up.
  };

  struct Options {
    HandshakeConfig handshake_config;
    std::string note;
    Duration head_start{};  ///< How long an address is tried before the next is tried as well.
    Duration connect_limit = Duration::max();
    std::optional<Duration> host_timeout{};  ///< For `Socket::expect_answers`.
    std::optional<Endpoint> source{};        ///< The local address, unless the kernel is to choose it.
    /// Called after each failure. Returns the delay before that route's next attempt, or nullopt to give it up.
    std::function<std::optional<Duration>(const Route&)> retry;
    std::function<void()> on_done = [] {};
  };

  Connector(Strand& strand, Options options) : strand_(strand), options_(std::move(options)) {}
  Connector(const Connector&) = delete;
  Connector& operator=(const Connector&) = delete;

  /// Adds a route, unless `endpoint` has one already.
  void add(const Endpoint& endpoint);
  const std::list<Route>& routes() const { return routes_; }

  /// The route whose socket the server has admitted, or null.
  Route* connected() const { return connected_; }
  /// Whether a route is connected, or all have been given up.
  bool done() const;
  /// Whether `Socket::is_losing_packets` holds for every route that could still succeed. False if one has not been
  /// tried yet.
  bool is_losing_packets() const;

 private:
  void start(Route& route);
  void start_next(Duration delay);
  void advance(Route& route);
  void fail(Route& route, std::error_code error);

  Strand& strand_;
  Options options_;
  std::list<Route> routes_;
  Route* connected_ = nullptr;
};

}  // namespace colligo::control
