#pragma once

#include <map>
#include <optional>

#include "bootstrap/wire.hpp"
#include "control/event_loop.hpp"
#include "control/framed_socket.hpp"

namespace colligo::bootstrap {

/// One connection to a store's server, shared by any number of threads. The control thread reads the replies. A request
/// that times out leaves the connection usable. A forked child must not destroy it.
class Client {
 public:
  explicit Client(control::Socket socket);
  ~Client() { strand_.stop(); }

  /// Sends `request`, and returns its reply unless the deadline comes first. If the connection has ended, throws
  /// std::system_error with `FramedSocket::error`.
  std::optional<wire::Message> ask(wire::Message request, const Deadline& deadline);

 private:
  void advance();

  control::Strand strand_;
  control::FramedSocket socket_;
  std::uint32_t next_id_ = 0;
  std::map<std::uint32_t, std::optional<wire::Message>> awaited_;
  control::Event event_;
};

}  // namespace colligo::bootstrap
