#pragma once

#include <list>
#include <optional>

#include "control/event_loop.hpp"
#include "control/handshake.hpp"
#include "control/socket.hpp"

namespace colligo::control {

/// Accepts and authenticates connections, for every server of the control plane. The number of clients that have yet
/// to pass the handshake is bounded, so that they cannot use up memory or descriptors. At the bound, an old client is
/// evicted for a new one, so that they cannot lock others out either. A genuine client that is evicted reconnects.
///
/// Used under the lock of its strand, which is also held during the callbacks.
class AuthAcceptor {
 public:
  struct Options {
    /// A client of a Unix socket must always be this user's. Without a handshake, that is the only check.
    std::optional<HandshakeConfig> handshake_config;
    std::function<void(Socket, const std::string& note)> on_accept;
    /// Whether to admit a client that has proved the secret, or else to tell it to retry later. May call `close`.
    std::function<bool(const std::string& note)> is_expected = [](const std::string&) { return true; };
  };

  AuthAcceptor(Strand& strand, Socket listener, Options options);
  ~AuthAcceptor() { close(); }

  /// Also accepts clients from `listener`. They count towards the same bound.
  void add_listener(Socket listener);

  /// Stops listening, and drops the pending clients.
  void close();

  /// Evicts one pending client to free a descriptor: the oldest that has sent no hello, or else the oldest whose time
  /// is up. Returns false if there is no such client.
  bool make_room();

  bool has_pending_clients() const { return !clients_.empty(); }
  /// Whether a client has been rejected because this process had no descriptor left.
  bool exhausted() const { return exhausted_; }

 private:
  struct Listener {
    Socket socket;
    Event event{};
  };

  struct PendingClient {
    Socket socket;
    ServerHandshake handshake;
    Clock::time_point accepted = Clock::now();
    Event event{};
  };

  void accept_some(Listener& listener);
  bool accept_one(const Socket& listener);
  static Socket accept(const Socket& listener);
  bool reject(const Socket& listener);
  void hold_spare();
  void advance(std::list<PendingClient>::iterator pending);

  Strand& strand_;
  Options options_;
  Descriptor spare_;
  std::size_t max_clients_ = connection_quota();
  std::list<PendingClient> clients_;
  bool exhausted_ = false;
  std::list<Listener> listeners_;
};

}  // namespace colligo::control
