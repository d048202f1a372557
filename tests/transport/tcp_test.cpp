// The TCP transport and the connection manager under it, on loopback.
#include "transport/tcp/tcp.hpp"

#include <gmock/gmock.h>
#include <netinet/in.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <colligo/error.hpp>
#include <thread>

#include "control/endpoint.hpp"
#include "control/handshake.hpp"
#include "transport/eager_buffers.hpp"
#include "util/deadline.hpp"

namespace colligo::transport {
namespace {

using namespace std::chrono_literals;
using Mode = TcpTransport::Mode;
using testing::HasSubstr;

constexpr std::uint64_t key = 5;

template <class Condition>
bool eventually(Condition condition) {
  for (const Deadline deadline(30s); !deadline.passed(); std::this_thread::sleep_for(200us)) {
    if (condition()) return true;
  }
  return false;
}

/// Three ranks, each a host of its own.
class Tcp : public testing::Test {
 protected:
  void start(const std::vector<std::string>& secrets = {"s", "s", "s"}, const std::string& last_job = "job") {
    std::vector<control::PeerAddress> peer_addresses;
    for (int rank = 0; rank < 3; ++rank) {
      boards.push_back(std::make_shared<control::ConnectionManager>(
          control::ConnectionManager::Setup{rank, rank == 2 ? last_job : "job", secrets[rank], 2s}));
      peer_addresses.push_back({rank, boards.back()->port(), {"127.0.0.1"}});
    }
    for (const auto& registry : boards) registry->set_peer_addresses(peer_addresses);
  }

  std::unique_ptr<TcpTransport> open(int rank, Mode mode = Mode::messages) {
    auto transport = std::make_unique<TcpTransport>(boards[rank], key, rank, mode);
    transport->connect({0, 1, 2});
    return transport;
  }

  /// A connection from `rank` to rank 0, past its handshake.
  control::Socket dial_by_hand(int rank) {
    const auto accept_queue = boards[rank]->open(key);
    boards[rank]->dial(0, key, accept_queue, false);
    std::vector<control::ConnectionManager::Arrival> arrivals;
    EXPECT_TRUE(eventually([&] { return !(arrivals = accept_queue->take()).empty(); }));
    return std::move(arrivals.at(0).socket);
  }

  static Request outcome_of_send(Transport& transport, int peer) {
    Request request;
    transport.send(peer, {}, request);
    EXPECT_TRUE(eventually([&] { return transport.progress(), request.state != Request::State::pending; }));
    return request;
  }

  std::vector<std::shared_ptr<control::ConnectionManager>> boards;
};

TEST_F(Tcp, AnotherJobOrTokenIsRefusedByName) {
  start({"s", "t", "s"}, "bob");
  const auto transport = open(0);
  EXPECT_THAT(outcome_of_send(*transport, 1).reason, HasSubstr("token is different"));
  EXPECT_THAT(outcome_of_send(*transport, 2).reason, HasSubstr("another job is there"));
}

TEST_F(Tcp, IdleAndGarbledCallersKeepNobodyOut) {
  start();
  std::vector<Descriptor> strangers;
  for (int i = 0; i < 300; ++i) {
    const sockaddr_in address{AF_INET, htons(boards[0]->port()), {htonl(INADDR_LOOPBACK)}, {}};
    const Descriptor& stranger = strangers.emplace_back(socket(AF_INET, SOCK_STREAM, 0));
    ASSERT_EQ(connect(stranger.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
    if (i % 10 == 0) send(stranger.get(), "GET / HTTP/1.1\r\n\r\n", 18, MSG_NOSIGNAL);
  }
  const auto receiver = open(0);
  EXPECT_EQ(outcome_of_send(*open(1), 0).state, Request::State::done);
}

TEST_F(Tcp, ACallerThatHadToMakeRoomCallsAgain) {
  start();
  const Descriptor listener = control::Endpoint::resolve("127.0.0.1", 0).front().listen();
  boards[1] = std::make_shared<control::ConnectionManager>(control::ConnectionManager::Setup{1, "job", "s", 600s});
  boards[1]->set_peer_addresses({{0, control::Endpoint::bound_to(listener).port(), {"127.0.0.1"}}, {1, 0, {}}});
  const auto accept_queue = boards[1]->open(key);
  boards[1]->dial(0, key, accept_queue, false);
  const control::HandshakeConfig handshake_config{"rank 0 of job", "s",
                                                  control::HandshakeConfig::Binding::address_and_port};
  for (int round = 0; round < 5; ++round) {
    ASSERT_TRUE(control::await(listener, POLLIN, Deadline(30s)));
    const Descriptor caller(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK));
    control::ServerHandshake handshake(caller.get(), handshake_config);
    if (round < 2) continue;
    ASSERT_TRUE(eventually([&] { return handshake.advance() == control::ServerHandshake::Outcome::proved; }));
    if (round == 4) handshake.admit();
  }
  std::vector<control::ConnectionManager::Arrival> arrivals;
  ASSERT_TRUE(eventually([&] { return !(arrivals = accept_queue->take()).empty(); }));
  EXPECT_TRUE(arrivals.front().socket) << arrivals.front().failure;
}

TEST_F(Tcp, AStreamThatEndsAnywhereInAMessageGoesQuiet) {
  const std::string message("\x04\0\0\0abcd", 8);
  for (std::size_t length = 0; length < message.size(); ++length) {
    boards.clear();
    start();
    EagerBuffers eager_buffers(open(0), 100);
    eager_buffers.watch(1);
    dial_by_hand(1).send(std::as_bytes(std::span(message)).first(length));
    const auto nothing = [](int, auto) { ADD_FAILURE() << "a torn message was delivered"; };
    EXPECT_TRUE(eventually([&] { return !eager_buffers.progress(nothing) && !eager_buffers.recv_error(1).empty(); }))
        << length;
    EXPECT_FALSE(eager_buffers.transport().hears(1));
  }
}

TEST_F(Tcp, ABusyPeerHidesNoOther) {
  start();
  const auto transport = open(0);
  std::array sockets{dial_by_hand(1), dial_by_hand(2)};
  for (control::Socket& socket : sockets) socket.send(header_bytes(std::uint32_t{0}));
  EXPECT_TRUE(eventually([&] { return transport->progress(), transport->probe() == 1; }));
  EXPECT_TRUE(eventually([&] { return transport->progress(), transport->probe() == 2; }));
}

TEST_F(Tcp, AReaderThatIsStoppedForLongIsNotCutOff) {
  start();
  const auto reader = open(0, Mode::heartbeats);
  const auto writer = open(1, Mode::heartbeats);
  const std::vector<std::byte> message(Transport::max_message);
  Request request;
  writer->send(0, message, request);
  for (const Deadline twice_the_limit(4s); !twice_the_limit.passed(); std::this_thread::sleep_for(10ms))
    writer->progress();
  EXPECT_EQ(request.state, Request::State::pending) << request.reason;
}

#ifndef __SANITIZE_ADDRESS__  // The checks of types in that build need descriptors of their own.
TEST_F(Tcp, ALackOfDescriptorsIsNotBlamedOnThePeer) {
  start();
  const auto transport = open(0);
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const int first_free = Descriptor(socket(AF_INET, SOCK_STREAM, 0)).get();
  const rlimit full{static_cast<rlim_t>(first_free), limit.rlim_max};
  setrlimit(RLIMIT_NOFILE, &full);
  Request request;
  transport->send(1, {}, request);
  EXPECT_THAT([&] { eventually([&] { return transport->progress(), false; }); },
              testing::ThrowsMessage<Error>(HasSubstr("ulimit -n")));
  setrlimit(RLIMIT_NOFILE, &limit);
}

TEST_F(Tcp, ACallerLearnsThatThePeerLacksDescriptors) {
  start();
  const auto transport = open(0);
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const Descriptor caller(socket(AF_INET, SOCK_STREAM, 0));
  const rlimit full{static_cast<rlim_t>(caller.get() + 1), limit.rlim_max};
  setrlimit(RLIMIT_NOFILE, &full);
  const sockaddr_in address{AF_INET, htons(boards[0]->port()), {htonl(INADDR_LOOPBACK)}, {}};
  EXPECT_EQ(connect(caller.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
  const control::HandshakeConfig handshake_config;
  control::ClientHandshake call(caller.get(), handshake_config, "");
  auto outcome = control::ClientHandshake::Outcome::pending;
  eventually([&] { return (outcome = call.advance()) != control::ClientHandshake::Outcome::pending; });
  setrlimit(RLIMIT_NOFILE, &limit);
  EXPECT_THAT(make_error_code(outcome).message(), HasSubstr("ulimit -n"));
  EXPECT_EQ(outcome_of_send(*open(1), 0).state, Request::State::done);
}
#endif

}  // namespace
}  // namespace colligo::transport
