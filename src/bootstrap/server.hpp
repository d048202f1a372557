#pragma once

#include <memory>

#include "control/handshake.hpp"
#include "util/descriptor.hpp"

namespace colligo::bootstrap {

/// Holds a store's data and answers its clients, on a thread of its own. A forked child must not destroy it.
/// A client's note in the handshake is the rank that it claims, or -1, then a space and who it is.
class Server {
 public:
  struct Options {
    Descriptor listener;  ///< May be empty.
    Descriptor owner;     ///< Connected to this process's own client, which needs no token.
    control::HandshakeConfig handshake_config;
    /// If positive, the server is rank 0's for one init: it stops listening once ranks 1 to `ranks - 1` have come.
    /// So a rank that hurries on to its next init can only find the next server, however long this one lives.
    int ranks = 0;
  };

  explicit Server(Options options);
  /// Gives replies that are under way a second to leave.
  ~Server();

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace colligo::bootstrap
