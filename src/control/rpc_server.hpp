#pragma once

#include <functional>
#include <list>
#include <thread>

#include "control/connection_manager.hpp"
#include "control/rpc_connection.hpp"

namespace colligo::control {

/// Answers requests in order of arrival, on a thread of its own, so that it responds whatever the program is doing. It
/// serves this user's processes on this host through a Unix socket, and other hosts through the connection manager.
/// Thread-safe.
class RpcServer {
 public:
  static constexpr std::size_t max_question = 512 << 10;
  static constexpr std::size_t max_callers = 64;  ///< Beyond this the oldest client is dropped. A genuine one retries.

  struct Handlers {
    /// Returns the response to a request, or nullopt if the request is invalid.
    std::function<std::optional<std::string>(std::string_view)> answer;
    /// Does periodic work before each sleep of the server's thread. Returns the longest that the thread may sleep.
    std::function<Duration()> tidy;
  };

  /// `name` is that of an abstract Unix socket.
  RpcServer(const std::string& name, Handlers handlers);
  ~RpcServer();

  /// From now on, also serves the connections that arrive at `accept_queue`.
  void attend(std::shared_ptr<ConnectionManager::AcceptQueue> accept_queue);

  /// Wakes the server's thread, so that it calls `Handlers::tidy` again.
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
