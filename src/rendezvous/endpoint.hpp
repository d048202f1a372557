// Stream sockets, TCP or Unix. All are non-blocking and closed on exec.
#pragma once

#include <sys/socket.h>

#include <string>
#include <string_view>
#include <vector>

#include "base/deadline.hpp"
#include "base/descriptor.hpp"

namespace colligo::rendezvous {

class Endpoint {
 public:
  /// Every address of `host`. Throws InvalidArgument if it has none.
  static std::vector<Endpoint> resolve(const std::string& host, int port);
  /// A name in Linux's abstract namespace, which vanishes with its socket.
  static Endpoint abstract(std::string_view name);
  static Endpoint bound_to(const Descriptor& socket);

  // These two return no descriptor, and set errno, if they fail.
  Descriptor bind() const;
  Descriptor connect(const Deadline& deadline) const;

  /// "127.0.0.1:80" or "[::1]:80"; empty unless TCP.
  std::string text() const;
  int port() const;

 private:
  Descriptor open() const;
  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  sockaddr* address() { return reinterpret_cast<sockaddr*>(&storage_); }

  sockaddr_storage storage_{};
  socklen_t size_ = sizeof storage_;
};

/// Whether `socket` showed one of the poll `events`, or failed, before the deadline.
bool await(const Descriptor& socket, short events, const Deadline& deadline);

/// Whether this is a Unix socket whose other end belongs to another user.
bool peer_is_other_user(const Descriptor& socket);

}  // namespace colligo::rendezvous
