#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "control/event_loop.hpp"
#include "control/socket.hpp"
#include "util/event_fd.hpp"

namespace colligo::control {

struct HandshakeConfig;
class AuthAcceptor;

/// The keys of the heartbeats' and the RPC servers' accept queues. The connections of any other key carry data.
inline constexpr std::uint64_t heartbeat_key = 0;
inline constexpr std::uint64_t rpc_key = 1;

/// Where a rank may be reached. Which of the addresses works is found by trying them.
struct PeerAddress {
  int host = 0;
  int port = 0;
  std::vector<std::string> addresses;
};

/// The ends of a connection through a given network card.
struct PathAddresses {
  std::string local;
  std::vector<std::string> remote;  ///< To be tried in this order.
};

/// Makes and accepts all of a rank's TCP connections, on the control thread. Thread-safe.
///
/// Each connection starts with the handshake, in which the server identifies its job and rank. If an address leads to
/// some other process, the client tries the next address.
class ConnectionManager {
 public:
  struct Setup {
    int rank = 0;
    std::string job;  ///< The job's name, which is not secret.
    std::string secret;
    Duration host_timeout{};
    bool encrypt_data = true;  ///< Otherwise connections for data drop TLS after the handshake. Equal on all ranks.
  };

  struct Arrival {
    int rank = 0;
    bool dialled = false;    ///< This process made the connection, and did not accept it.
    Socket socket;           ///< Empty if the dial failed.
    std::string failure;     ///< Each address tried, and what happened.
    bool own_fault = false;  ///< The dial failed because this process ran out of descriptors.
    /// Why the dial failed. If the addresses failed in different ways, one that `is_silence` is preferred.
    std::error_code error{};
    int path = 0;  ///< As given to `dial_path`, on either end.
  };

  /// Receives the accepted connections for one key, and the results of dials. A key identifies a user of the manager,
  /// such as the RPC server, much as a port number does.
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

  /// The local address of a connection with another host, which is thus known to work. Empty until there is one.
  std::string reached_at();

  /// Sets all ranks' addresses, indexed by rank. Called once, before the first dial.
  void set_peer_addresses(std::vector<PeerAddress> peer_addresses);

  /// The addresses that `rank` has published.
  std::vector<std::string> addresses_of(int rank);

  /// Creates the accept queue for `key`. Connections that arrived for `key` earlier are moved to it.
  std::shared_ptr<AcceptQueue> open(std::uint64_t key);

  /// Whether `accept_queue` holds arrivals. Every connection whose client has been admitted by now is counted.
  bool has_arrivals(AcceptQueue& accept_queue);

  /// Connects, in the background, to the accept queue that `rank` has for `key`. The connection or the failure is
  /// delivered to `accept_queue`; destroying that queue cancels the dial. A `persistent` dial waits for a free
  /// descriptor instead of failing.
  void dial(int rank, std::uint64_t key, const std::shared_ptr<AcceptQueue>& accept_queue, bool persistent);
  /// Like `dial`, but only between `addresses`. `path` is above 0, and tells the connection from the others to `rank`.
  void dial_path(int rank, std::uint64_t key, const std::shared_ptr<AcceptQueue>& accept_queue, int path,
                 const PathAddresses& addresses);
  /// Whether a dial for `accept_queue` is losing packets, in the sense of `Connector::is_losing_packets`.
  bool is_losing_packets(const AcceptQueue& accept_queue);

 private:
  struct Dial;

  HandshakeConfig handshake_config_of(int rank) const;
  Socket prepare(std::uint64_t key, Socket socket) const;
  void deliver(std::uint64_t key, Arrival arrival);
  void deliver(const std::weak_ptr<AcceptQueue>& accept_queue, Arrival arrival);

  Setup setup_;
  int port_ = 0;
  Strand strand_;  // Guards all below.
  std::vector<PeerAddress> peer_addresses_;
  std::string reached_at_;
  std::map<int, std::string> known_addresses_;  // The address that has worked for each host.
  std::map<std::uint64_t, std::weak_ptr<AcceptQueue>> accept_queues_;
  std::list<std::pair<std::uint64_t, Arrival>> early_;
  // The latest keys whose accept queues were destroyed. Connections for them are dropped.
  std::deque<std::uint64_t> closed_;
  std::list<Dial> dials_;
  Event sweep_;  // Destroys the dials that are done or cancelled.
  std::unique_ptr<AuthAcceptor> acceptor_;
};

}  // namespace colligo::control
