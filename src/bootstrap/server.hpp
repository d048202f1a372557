#pragma once

#include <memory>

#include "control/handshake.hpp"
#include "util/descriptor.hpp"

namespace colligo::bootstrap {

/// Holds a store's data and answers its clients, on a thread of its own. A forked child must not destroy it. A client's
/// note in the handshake is its rank, or -1, then a space and its host and thread id.
class Server {
 public:
  struct Options {
    Descriptor listener;  ///< May be empty.
    Descriptor owner;     ///< Connected to this process's own client, which needs no token.
    control::HandshakeConfig handshake_config;
    /// If positive, this is rank 0's server for a single init, and it stops listening once ranks 1 to `ranks - 1` have
    /// connected. A rank that moves on to its next init can then only reach the next server, however long this one
    /// lives.
    int ranks = 0;
  };

  explicit Server(Options options);
  /// Waits up to a second for queued replies to be sent.
  ~Server();

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace colligo::bootstrap
