#pragma once

#include <functional>
#include <list>
#include <thread>

#include "control/connection_manager.hpp"
#include "control/rpc_connection.hpp"

namespace colligo::net {

/// Answers questions on a thread of its own, whatever the program is doing: those of this user's processes on this
/// host, and those that come through the switchboard, in the order in which they came. Thread-safe.
class Clerk {
 public:
  static constexpr std::size_t max_question = 512 << 10;
  static constexpr std::size_t max_callers = 64;  ///< Beyond that the oldest is hung up on. A real one calls again.

  struct Duties {
    /// Nothing, for a question that makes no sense.
    std::function<std::optional<std::string>(std::string_view)> answer;
    /// Called before each sleep. Returns how long that may last.
    std::function<Duration()> tidy;
  };

  /// `name` is that of an abstract Unix socket.
  Clerk(const std::string& name, Duties duties);
  ~Clerk();

  /// From now on, also takes the callers that arrive at `desk`.
  void attend(std::shared_ptr<Switchboard::Desk> desk);

  /// Makes it tidy again.
  void rouse() const { chime_.ring(); }

 private:
  struct Caller {
    Errand errand;
    bool answered = false;
  };

  void serve();
  void admit(Socket socket);
  bool is_done_with(Caller& caller) const;
  bool accept_callers();

  Duties duties_;
  Socket listener_;
  Chime chime_;
  std::list<Caller> callers_;
  std::mutex mutex_;  // Guards the two below.
  std::shared_ptr<Switchboard::Desk> desk_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace colligo::net
