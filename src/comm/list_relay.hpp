// How the process that reads a rendezvous's list from the store passes it to the others on its host.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "comm/peer_record.hpp"
#include "transport/shm/fd_exchange.hpp"

namespace colligo::comm {

/// One process's end of the relay. The simulator has an implementation of its own.
class ListRelay {
 public:
  virtual ~ListRelay() = default;

  /// Queues `list` for each of `receivers`, without waiting for them. Skips those that cannot be reached.
  virtual void send(const std::vector<PeerRecord>& receivers, std::int64_t round, const std::string& list) = 0;

  /// Returns the list of `round`, if it has been sent.
  virtual std::optional<std::string> receive(std::int64_t round) = 0;
};

/// Passes the list as shared memory. It has a socket of its own, because the job's secret is in the list: the sender
/// proves the receiver's nonce instead, which it too can know only from the store.
class SharedMemoryRelay final : public ListRelay {
 public:
  explicit SharedMemoryRelay(const PeerRecord& mine);

  void send(const std::vector<PeerRecord>& receivers, std::int64_t round, const std::string& list) override;
  std::optional<std::string> receive(std::int64_t round) override;

 private:
  std::string nonce_;
  shm::FdExchange fd_exchange_;
};

}  // namespace colligo::comm
