#pragma once

#include <functional>
#include <list>
#include <thread>

#include "control/connection_manager.hpp"
#include "control/rpc_connection.hpp"

namespace colligo::control {

/// Answers questions on a thread of its own, whatever the program is doing: those of this user's processes on this
/// host, and those that come through the connection manager, in the order in which they came. Thread-safe.
class RpcServer {
 public:
  static constexpr std::size_t max_question = 512 << 10;
  static constexpr std::size_t max_callers = 64;  ///< Beyond that the oldest is hung up on. A real one calls again.

  struct Handlers {
    /// Nothing, for a question that makes no sense.
    std::function<std::optional<std::string>(std::string_view)> answer;
    /// Called before each sleep. Returns how long that may last.
    std::function<Duration()> tidy;
  };

  /// `name` is that of an abstract Unix socket.
  RpcServer(const std::string& name, Handlers handlers);
  ~RpcServer();

  /// From now on, also takes the callers that arrive at `accept_queue`.
  void attend(std::shared_ptr<ConnectionManager::AcceptQueue> accept_queue);

  /// Makes it tidy again.
  void wake_up() const { event_fd_.notify(); }

 private:
  struct Caller {
    RpcConnection rpc;
    bool answered = false;
  };

  void serve();
  void admit(Socket socket);
  bool is_done_with(Caller& caller) const;
  bool accept_callers();

  Handlers handlers_;
  Socket listener_;
  EventFd event_fd_;
  std::list<Caller> callers_;
  std::mutex mutex_;  // Guards the two below.
  std::shared_ptr<ConnectionManager::AcceptQueue> accept_queue_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace colligo::control
