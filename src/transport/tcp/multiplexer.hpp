#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "control/connection_manager.hpp"
#include "transport/tcp/shared_connection.hpp"

namespace colligo::transport {

/// Carries the collectives of all of a runtime's groups over TCP, on one `SharedConnection` to each peer. A group's
/// transport is a context id on those connections, and has no descriptor or thread of its own. Thread-safe.
class TcpMultiplexer {
 public:
  /// Called when a connection has got a socket.
  using OnAttach = std::function<void(int rank, int path, SharedConnection& connection)>;

  /// `rank` is this process's rank in the job. A connection manager serves one multiplexer.
  TcpMultiplexer(std::shared_ptr<control::ConnectionManager> manager, int rank, OnAttach on_attach = {});

  /// Returns a transport among the job's `ranks`, or among those that a later `connect` names. `context` is the same
  /// on all of them, and is never used again. The transport must not outlive this object.
  ///
  /// The lower rank of a pair connects, so both ends must always post, and `probe` finds nothing.
  std::unique_ptr<Transport> open(std::uint64_t context, std::vector<int> ranks);

  /// Makes a further connection to `rank`, in the background and only once. In a transport among n ranks, `path` of
  /// peer i is then peer `i + path * n`, on both ends.
  void dial(int rank, int path, const control::PathAddresses& addresses);

 private:
  class ContextTransport;
  using ContextState = SharedConnection::ContextState;

  SharedConnection& connection_to(int rank, int path);
  void admit_arrivals();
  ContextState state_of(std::uint64_t context);
  void close(std::uint64_t context, const std::vector<int>& ranks) noexcept;
  std::unique_ptr<EventFd> borrow_event();
  void return_event(std::unique_ptr<EventFd> event);

  const std::shared_ptr<control::ConnectionManager> manager_;
  const int rank_;
  const OnAttach on_attach_;
  const std::shared_ptr<control::ConnectionManager::AcceptQueue> accept_queue_;
  std::mutex admitting_;  // Keeps arrivals in order. Taken before any connection's lock.

  std::mutex mutex_;                                             // Guards all below. No other lock is taken under it.
  std::map<std::pair<int, int>, SharedConnection> connections_;  // By rank and path.
  std::map<std::uint64_t, ContextState> contexts_;
  std::deque<std::uint64_t> closed_;  // The closed contexts that `contexts_` still lists, oldest first.
  std::unique_ptr<EventFd> spare_event_ = std::make_unique<EventFd>();
};

}  // namespace colligo::transport
