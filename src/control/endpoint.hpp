// Stream sockets, TCP or Unix. All are non-blocking and closed on exec.
#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "util/deadline.hpp"
#include "util/descriptor.hpp"

namespace colligo::control {

inline constexpr const char* loopback = "127.0.0.1";

class Endpoint {
 public:
  /// Every address of `host`. Throws InvalidArgument if it has none.
  static std::vector<Endpoint> resolve(const std::string& host, int port);
  /// The endpoint at a numeric `address`, if it is one. Never blocks.
  static std::optional<Endpoint> parse(const std::string& address, int port);
  /// A name in Linux's abstract namespace, which vanishes with its socket.
  static Endpoint abstract(std::string_view name);
  /// Every interface, in IPv4 and, if this host has it, IPv6.
  static Endpoint anywhere(int port);
  static Endpoint bound_to(const Descriptor& socket);
  static Endpoint peer_of(const Descriptor& socket);

  Endpoint at_port(int port) const;

  // These return no descriptor, and set errno, if they fail.
  Descriptor bind() const;
  Descriptor listen() const;
  /// Starts to connect, from `source` if there is one. Once the socket is writable, `outcome` gives the result.
  Descriptor dial(const std::optional<Endpoint>& source = {}) const;
  std::error_code outcome(const Descriptor& socket) const;

  /// "127.0.0.1" or "::1"; empty unless TCP.
  std::string host() const;
  /// "127.0.0.1:80" or "[::1]:80"; empty unless TCP.
  std::string text() const;
  int port() const;
  bool operator==(const Endpoint& other) const;

 private:
  static int look_up(const std::string& host, int port, int flags, std::vector<Endpoint>& found);
  Descriptor open() const;
  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  sockaddr* address() { return reinterpret_cast<sockaddr*>(&storage_); }

  sockaddr_storage storage_{};
  socklen_t size_ = sizeof storage_;
};

/// Polls `socket`. Returns true if one of `events` or an error occurs before the deadline.
bool await(const Descriptor& socket, short events, const Deadline& deadline);

/// Whether this is a Unix socket whose other end belongs to another user.
bool peer_is_other_user(const Descriptor& socket);

}  // namespace colligo::control
