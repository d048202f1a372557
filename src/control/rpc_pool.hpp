#pragma once

#include <map>

#include "control/rpc_connection.hpp"

namespace colligo::control {

/// Keeps a connection open to each recently queried rank on another host, because a TLS handshake costs far more than a
/// request. A dial continues after the query that began it has given up, so the next query waits for the same
/// handshake. Thread-safe.
///
/// A connection that nobody else holds is closed when a query finds the pool full, least recently used first, or once
/// it has been idle for one to two times `idle_limit`.
class RpcPool {
 public:
  explicit RpcPool(std::shared_ptr<ConnectionManager> manager, std::size_t capacity = connection_quota(),
                   Duration idle_limit = std::chrono::seconds(10));
  ~RpcPool() { strand_.stop(); }

  /// Returns the connection to `rank`, which must not outlive the pool. Dials if there is none, or if it has failed or
  /// is losing packets. Throws `Error` if this process is out of descriptors.
  std::shared_ptr<RpcConnection> get(int rank);
  /// Call when `connection` has delivered an answer. Pools it for `rank`, even if `get` has replaced it meanwhile.
  void keep(int rank, std::shared_ptr<RpcConnection> connection);

 private:
  struct Entry {
    std::shared_ptr<RpcConnection> connection;
    Clock::time_point used;

    bool is_held() const { return connection.use_count() > 1; }
  };

  void put(int rank, std::shared_ptr<RpcConnection> connection);
  bool evict_one();
  void close_idle();

  std::shared_ptr<ConnectionManager> manager_;
  std::size_t capacity_;
  Duration idle_limit_;
  Strand strand_;  // Guards all below.
  std::map<int, Entry> entries_;
  Event idle_timer_;
};

}  // namespace colligo::control
