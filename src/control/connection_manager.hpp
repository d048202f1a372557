#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "control/socket.hpp"
#include "util/event_fd.hpp"

namespace colligo::control {

struct HandshakeConfig;
template <class Socket>
class AuthAcceptor;

/// Where a rank may be reached. Which of the addresses works is found by trying them.
struct PeerAddress {
  int host = 0;
  int port = 0;
  std::vector<std::string> addresses;
};

/// Makes and accepts all of a rank's TCP connections, on a thread of its own. Thread-safe.
///
/// Each opens with the handshake, in which the listener names its job and rank. So an address that leads somewhere else
/// learns nothing, and is passed over.
class ConnectionManager {
 public:
  struct Setup {
    int rank = 0;
    std::string job;  ///< Public.
    std::string secret;
    Duration host_timeout{};
  };

  struct Arrival {
    int rank = 0;
    bool dialled = false;    ///< By this end.
    Socket socket;           ///< Empty if the dial failed.
    std::string failure;     ///< Each address tried, and what happened.
    bool own_fault = false;  ///< This process has run out of descriptors.
  };

  /// Where the connections for one key go.
  class AcceptQueue {
   public:
    int descriptor() const { return event_fd_.get(); }  ///< Readable when there are arrivals.
    std::vector<Arrival> take();

   private:
    friend ConnectionManager;
    void put(Arrival arrival);

    EventFd event_fd_;
    std::mutex mutex_;
    std::vector<Arrival> arrivals_;
  };

  /// Listens on a free port.
  explicit ConnectionManager(Setup setup);
  ~ConnectionManager();

  int port() const { return port_; }
  Duration host_timeout() const { return setup_.host_timeout; }

  /// An address of this host through which a connection with another host runs; empty before there is one.
  std::string reached_at();

  /// Called once, before the first dial. By rank.
  void set_peer_addresses(std::vector<PeerAddress> peer_addresses);

  /// Connections that came for `key` before it was opened are on the accept queue.
  std::shared_ptr<AcceptQueue> open(std::uint64_t key);

  /// Calls the accept queue that `rank` has for `key`. The outcome goes to `accept_queue`, and the dial is dropped if
  /// that goes first. A `persistent` dial waits for a free descriptor instead of failing.
  void dial(int rank, std::uint64_t key, const std::shared_ptr<AcceptQueue>& accept_queue, bool persistent);

 private:
  struct Attempt;
  struct Dial;

  void serve();
  void admit_callers();
  bool poll_once(Dial& dial);
  bool start_attempts(Dial& dial);
  HandshakeConfig handshake_config_of(int rank) const;
  void deliver(std::uint64_t key, Arrival arrival);
  void deliver(const std::weak_ptr<AcceptQueue>& accept_queue, Arrival arrival);

  Setup setup_;
  Socket listener_;
  int port_ = 0;
  EventFd event_fd_;
  std::mutex mutex_;  // Guards all below.
  std::vector<PeerAddress> peer_addresses_;
  std::string reached_at_;
  std::map<int, std::string> routes_;  // The address that has worked for each host.
  std::map<std::uint64_t, std::weak_ptr<AcceptQueue>> accept_queues_;
  std::list<std::pair<std::uint64_t, Arrival>> early_;
  std::deque<std::uint64_t> closed_;  // The latest keys whose accept queues have gone.
  std::list<Dial> dials_;
  std::unique_ptr<AuthAcceptor<Socket>> auth_acceptor_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace colligo::control
