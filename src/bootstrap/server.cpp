#include "bootstrap/server.hpp"

#include <sys/socket.h>

#include <array>
#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <cerrno>
#include <colligo/error.hpp>
#include <deque>
#include <map>
#include <set>
#include <unordered_map>

#include "bootstrap/wire.hpp"
#include "control/auth_acceptor.hpp"
#include "control/endpoint.hpp"
#include "util/process.hpp"

namespace colligo::bootstrap {
namespace {

using namespace std::chrono_literals;
using wire::Message;
using wire::Verb;

constexpr std::size_t max_unanswered = 4096;  // Per connection: waits in progress, and replies not yet sent.

/// A socket for which Asio only reports readiness. We call send and recv ourselves, because Asio's asynchronous writes
/// would not guarantee that one reply is sent before the next is handled.
class Socket {
 public:
  Socket(asio::io_context& io, Descriptor fd) : fd_(std::move(fd)), watch_(io) {
    if (fd_) watch_.assign(fd_.get());
  }
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket() { close(); }

  int get() const { return fd_.get(); }
  bool open() const { return static_cast<bool>(fd_); }

  void when(asio::posix::descriptor_base::wait_type ready, std::function<void()> action) {
    watch_.async_wait(ready, [action = std::move(action)](std::error_code error) {
      if (!error) action();
    });
  }

  void close() {
    if (!fd_) return;
    watch_.release();
    shutdown(fd_.get(), SHUT_RDWR);  // Ends the connection even if a forked child has a copy.
    fd_ = {};
  }

 private:
  Descriptor fd_;
  asio::posix::stream_descriptor watch_;
};

constexpr auto readable = asio::posix::descriptor_base::wait_read;
constexpr auto writable = asio::posix::descriptor_base::wait_write;

using Value = std::shared_ptr<const std::string>;

struct Reply {
  std::uint32_t id = 0;
  Verb verb = Verb::done;
  std::int64_t number = 0;
  Value value{};  // Shared with `data_`, so that replies queued for a slow client hold no copies.
};

struct Waiter;

struct Connection {
  Connection(asio::io_context& io, Descriptor fd) : socket(io, std::move(fd)) {}

  Socket socket;
  wire::Parser parser;
  std::set<std::shared_ptr<Waiter>> waiters;
  std::deque<Reply> replies;
  std::string sending;  // The first of `replies`, encoded.
  std::size_t sent = 0;
};
using Peer = std::shared_ptr<Connection>;
using Waiters = std::multimap<std::string, Waiter*>;

struct Waiter {
  Peer peer;
  std::uint32_t id;
  bool wants_value;
  asio::steady_timer timer;
  Waiters::iterator place{};
};

}  // namespace

class Server::Loop {
 public:
  explicit Loop(Options options) : listener_(std::move(options.listener)), ranks_(options.ranks) {
    owner_ = adopt(std::move(options.owner));
    if (listener_) {
      auth_acceptor_.emplace(listener_.get(), std::move(options.handshake_config),
                             [this] { return control::accept_caller(listener_.get()); });
      auth_acceptor_watch_.assign(checked(fcntl(auth_acceptor_->descriptor(), F_DUPFD_CLOEXEC, 0), "serve the store"));
      asio::post(io_, [this] { watch_auth_acceptor(); });
    }
    thread_ = start_thread("colligo-store", [this] { run(); });
  }

  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;

  ~Loop() {
    io_.stop();
    thread_.join();
  }

 private:
  void run() {
    try {
      io_.run();
      stop_listening();
      for (const Peer& peer : std::set(peers_)) {
        if (peer->replies.empty()) drop(peer);
      }
      closing_ = true;
      io_.restart();
      for (const Deadline deadline(1s); !peers_.empty() && io_.run_one_until(deadline.at()) > 0;) {
      }
    } catch (const std::exception&) {
      // Out of memory or the like. Stops serving instead of ending the process; clients see their connections close.
    }
    stop_listening();
    while (!peers_.empty()) drop(*peers_.begin());
  }

  void watch_auth_acceptor() {
    attend_auth_acceptor();
    if (!auth_acceptor_) return;
    auth_acceptor_watch_.async_wait(readable, [this](std::error_code error) {
      if (!error) watch_auth_acceptor();
    });
  }

  void attend_auth_acceptor() {
    if (!auth_acceptor_) return;
    bool all_came = false;
    for (auto& client : auth_acceptor_->attend()) {
      if (!all_came) all_came = greet(client);
    }
    if (all_came) return stop_listening();
    if (auth_acceptor_->rest() == Duration::max()) return;
    pause_.expires_after(auth_acceptor_->rest());
    pause_.async_wait([this](std::error_code error) {
      if (!error) attend_auth_acceptor();
    });
  }

  /// Admits an authenticated client, or tells it to retry. Returns true if it was the last rank to connect.
  bool greet(control::AuthAcceptor<Descriptor>::PendingClient& client) {
    const std::string claim = client.handshake.note();
    if (ranks_ > 0 && !claims_.insert(claim).second) {
      // This client has connected before, so its init failed and it is in a new one. It must wait for rank 0's next
      // server.
      client.handshake.put_off();
      return false;
    }
    const int rank = parse_integer<int>(claim.substr(0, claim.find(' '))).value_or(-1);
    if (rank > 0 && rank < ranks_) arrived_.insert(rank);
    const bool last = std::ssize(arrived_) + 1 == ranks_;
    // First, so that no rank can finish this init and then reach this server from its next init.
    if (last) close_listener();
    if (client.handshake.admit()) adopt(std::move(client.socket));
    return last;
  }

  void close_listener() {
    shutdown(listener_.get(), SHUT_RDWR);  // Stops listening even if a forked child has a copy.
    listener_ = {};
  }

  void stop_listening() {
    if (!auth_acceptor_) return;
    close_listener();
    auth_acceptor_watch_.close();
    auth_acceptor_.reset();
  }

  Peer adopt(Descriptor fd) {
    auto peer = std::make_shared<Connection>(io_, std::move(fd));
    peers_.insert(peer);
    peer->socket.when(readable, [this, peer] { receive(peer); });
    return peer;
  }

  void drop(const Peer& listed) {
    const Peer peer = listed;  // NOLINT(performance-unnecessary-copy-initialization): its entry is about to go.
    peer->socket.close();
    while (!peer->waiters.empty()) forget(**peer->waiters.begin());
    peers_.erase(peer);
  }

  void receive(const Peer& peer) {
    if (!peer->socket.open() || closing_) return;
    const auto count = recv(peer->socket.get(), buffer_.data(), buffer_.size(), 0);
    if (count == 0 || (count < 0 && errno != EAGAIN)) return drop(peer);
    if (count > 0) peer->parser.feed({buffer_.data(), static_cast<std::size_t>(count)});
    try {
      while (peer->socket.open()) {
        auto request = peer->parser.next();
        if (!request) return peer->socket.when(readable, [this, peer] { receive(peer); });
        if (peer->waiters.size() + peer->replies.size() >= max_unanswered) throw wire::Garbage();
        answer(peer, *request);
      }
    } catch (const wire::Garbage&) {
      drop(peer);
    }
  }

  void answer(const Peer& peer, Message& request) {
    const auto entry = data_.find(request.key);
    const Value value = entry == data_.end() ? nullptr : entry->second;
    switch (request.verb) {
      case Verb::set: return put(peer, {request.id}, request.key, std::move(request.value));
      case Verb::add:
        try {
          const std::int64_t sum = counter_plus(request.key, value ? std::string_view(*value) : "0", request.number);
          return put(peer, {request.id, Verb::done, sum}, request.key, std::to_string(sum));
        } catch (const InvalidArgument& error) {
          return refuse(peer, request.id, error.what());
        }
      case Verb::get:
      case Verb::wait:
        if (!value) return park(peer, request);
        return reply(peer, {request.id, Verb::done, 0, request.verb == Verb::get ? value : nullptr});
      default: throw wire::Garbage();
    }
  }

  /// Stores the value, sends `receipt` to `writer`, and replies to every client that waits for `key`.
  void put(const Peer& writer, const Reply& receipt, const std::string& key, std::string text) {
    const Value value = data_[key] = std::make_shared<const std::string>(std::move(text));
    std::vector<std::pair<Peer, Reply>> news{{writer, receipt}};
    for (auto found = waiters_.find(key); found != waiters_.end(); found = waiters_.find(key)) {
      Waiter& waiter = *found->second;
      news.emplace_back(waiter.peer, Reply{waiter.id, Verb::done, 0, waiter.wants_value ? value : nullptr});
      forget(waiter);
    }
    // Replies to `owner_` last, because this process may exit as soon as its own client has the reply.
    std::stable_partition(news.begin(), news.end(), [&](const auto& item) { return item.first != owner_; });
    for (const auto& [peer, message] : news) reply(peer, message);
  }

  void park(const Peer& peer, const Message& request) {
    const Deadline deadline{Duration(request.number)};
    const auto waiter = std::make_shared<Waiter>(
        Waiter{peer, request.id, request.verb == Verb::get, asio::steady_timer(io_, deadline.at())});
    peer->waiters.insert(waiter);
    waiter->place = waiters_.emplace(request.key, waiter.get());
    waiter->timer.async_wait([this, weak = std::weak_ptr(waiter)](std::error_code) {
      if (const auto expired = weak.lock()) {
        forget(*expired);
        reply(expired->peer, {expired->id, Verb::not_yet});
      }
    });
  }

  void forget(Waiter& waiter) {
    waiters_.erase(waiter.place);
    const Peer peer = waiter.peer;
    std::erase_if(peer->waiters, [&](const auto& owned) { return owned.get() == &waiter; });
  }

  void refuse(const Peer& peer, std::uint32_t id, const char* reason) {
    reply(peer, {id, Verb::refused, 0, std::make_shared<const std::string>(reason)});
  }

  void reply(const Peer& peer, const Reply& message) {
    peer->replies.push_back(message);
    if (peer->replies.size() == 1) flush(peer);
  }

  void flush(const Peer& peer) {
    while (peer->socket.open() && !peer->replies.empty()) {
      if (peer->sending.empty()) {
        const Reply& next = peer->replies.front();
        wire::append(peer->sending, {next.id, next.verb, next.number, {}, next.value ? *next.value : std::string()});
      }
      const std::string_view rest = std::string_view(peer->sending).substr(peer->sent);
      const auto count = send(peer->socket.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
      if (count < 0 && errno == EAGAIN) return peer->socket.when(writable, [this, peer] { flush(peer); });
      if (count < 0) return drop(peer);
      peer->sent += count;
      if (peer->sent == peer->sending.size()) {
        peer->replies.pop_front();
        std::string().swap(peer->sending);
        peer->sent = 0;
      }
    }
    if (closing_) drop(peer);
  }

  asio::io_context io_{1};
  asio::executor_work_guard<asio::io_context::executor_type> work_{io_.get_executor()};
  asio::steady_timer pause_{io_};
  Descriptor listener_;
  std::optional<control::AuthAcceptor<Descriptor>> auth_acceptor_;
  asio::posix::stream_descriptor auth_acceptor_watch_{io_};
  int ranks_;
  std::set<std::string> claims_;
  std::set<std::int64_t> arrived_;
  Peer owner_;
  std::set<Peer> peers_;
  std::unordered_map<std::string, Value> data_;
  Waiters waiters_;
  std::array<char, 64 << 10> buffer_;
  bool closing_ = false;
  std::thread thread_;
};

Server::Server(Options options) try {
  const StandardStreamsGuard guard;  // For Asio's descriptors.
  loop_ = std::make_unique<Loop>(std::move(options));
} catch (const std::system_error& error) {
  throw Error(std::string("cannot serve the store: ") + error.what());
}

Server::~Server() = default;

}  // namespace colligo::bootstrap
