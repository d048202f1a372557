#pragma once

#include <deque>
#include <map>
#include <set>
#include <unordered_map>

#include "bootstrap/wire.hpp"
#include "control/auth_acceptor.hpp"
#include "control/framed_socket.hpp"

namespace colligo::bootstrap {

/// Holds a store's data and answers its clients, on the control thread. A forked child must not destroy it. A client's
/// note in the handshake is its rank, or -1, then a space and its host and thread id.
class Server {
 public:
  struct Options {
    control::Socket listener;  ///< May be empty.
    control::Socket owner;     ///< Connected to this process's own client, which needs no token.
    control::HandshakeConfig handshake_config;
    /// If positive, this is rank 0's server for a single init, and it stops listening once ranks 1 to `ranks - 1` have
    /// connected. A rank that moves on to its next init can then only reach the next server, however long this one
    /// lives.
    int ranks = 0;
    control::Socket unix_listener{};  ///< Serves beside `listener`, unless it is empty.
  };

  explicit Server(Options options);
  /// Waits up to a second for queued replies to be sent.
  ~Server();

 private:
  using Value = std::shared_ptr<const std::string>;

  struct Reply {
    std::uint32_t id = 0;
    wire::Verb verb = wire::Verb::done;
    std::int64_t number = 0;
    Value value{};  // Shared with `data_`, so that replies queued for a slow client hold no copies.
  };

  struct Peer {
    control::FramedSocket socket;
    std::deque<Reply> replies{};
    std::size_t waits = 0;  // Its entries in `waiters_`.
    control::Event event{};
  };

  struct Waiter {
    Peer* peer;
    std::uint32_t id;
    bool wants_value;
    control::Event timeout{};
  };
  using Waiters = std::multimap<std::string, Waiter>;

  bool is_expected(const std::string& note);
  void adopt(control::Socket socket);
  bool serve(Peer& peer);
  void answer(Peer& peer, wire::Message& request);
  Value value_of(const std::string& key) const;
  std::string values_of(const std::string& packed_keys) const;
  void put(const std::string& key, std::string text);
  void send_one_long_reply();
  void end_wait(Waiters::iterator entry, const Value& value);
  static void reply(Peer& peer, Reply message);
  static void flush(Peer& peer);

  control::Strand strand_;
  int ranks_;
  std::set<std::string> notes_;
  std::set<int> arrived_;
  std::list<Peer> peers_;
  std::unordered_map<std::string, Value> data_;
  Waiters waiters_;
  std::deque<std::string> due_;  // Keys that are set, and whose waiters have yet to be sent the value.
  control::Event due_event_{strand_, [this] { send_one_long_reply(); }};
  bool closing_ = false;
  std::optional<control::AuthAcceptor> acceptor_;
};

}  // namespace colligo::bootstrap
