#pragma once

#include <deque>
#include <mutex>

#include "control/connection_manager.hpp"
#include "control/framed_socket.hpp"
#include "util/deadline.hpp"

namespace colligo::control {

/// A client's connection to one RPC server. It takes requests even while it is still connecting. They are pipelined,
/// and the server answers them in order. It has no thread: a `poll` for any request advances all of them. No method
/// blocks. Thread-safe.
class RpcConnection {
 public:
  /// One request. Releasing its `shared_ptr` abandons it: it is then not sent, or its answer is discarded.
  struct Call {
    std::string request;
    std::optional<std::string> answer{};  ///< May be read once `poll` has returned `answered`.
  };

  enum class Status : std::uint8_t {
    pending,
    answered,
    failed,
    own_fault,  ///< The dial failed because this process ran out of descriptors.
  };

  /// Takes a socket that is connected already.
  explicit RpcConnection(Socket socket);
  /// Dials `rank`. `manager` must outlive this object.
  RpcConnection(ConnectionManager& manager, int rank);

  std::shared_ptr<Call> call(std::string request);
  Status poll(const Call& call);
  /// What to wait for before the next `poll`. Another thread may take that event first, so keep the wait short.
  pollfd interest();

  bool has_failed();
  bool is_dialling();
  /// See `Socket::is_losing_packets`. A new dial first gets time to connect.
  bool is_losing_packets();

 private:
  void advance();

  std::mutex mutex_;
  ConnectionManager* manager_ = nullptr;
  std::shared_ptr<ConnectionManager::AcceptQueue> dial_;  // Set while the connection is being made.
  Deadline connect_deadline_{Duration::zero()};
  FramedSocket socket_;
  Status status_ = Status::pending;  // `pending` until the connection fails. Never `answered`.
  std::deque<std::weak_ptr<Call>> unsent_;
  std::deque<std::weak_ptr<Call>> unanswered_;
};

}  // namespace colligo::control
