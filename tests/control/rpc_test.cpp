// Queries to ranks on other hosts, and how many handshakes they take. All on loopback.
#include <fmt/core.h>

#include <deque>
#include <list>
#include <thread>

#include "control/rpc_fanout.hpp"
#include "control/rpc_server.hpp"
#include "control/silent_port.hpp"
#include "util/process.hpp"

namespace colligo::control {
namespace {

using namespace std::chrono_literals;
using bootstrap::ample;

std::string answer_of(int rank, std::string_view request) { return fmt::format("{} to {}", rank, request); }

class Rpc : public testing::Test {
 protected:
  /// Answers in `serve`, and counts the handshakes that it has completed.
  struct Server {
    std::shared_ptr<ConnectionManager> manager;
    std::shared_ptr<ConnectionManager::AcceptQueue> accept_queue;
    std::list<FramedSocket> clients{};
    int handshakes = 0;
  };

  struct Reply {
    Deadline due;
    FramedSocket* to;
    std::string bytes;
  };

  static std::shared_ptr<ConnectionManager> manager_of(int rank) {
    return std::make_shared<ConnectionManager>(ConnectionManager::Setup{rank, "job", "secret", ample});
  }

  /// The client is the rank after those at `ports`.
  void connect(const std::vector<int>& ports, std::size_t capacity = 64, Duration idle_limit = ample) {
    std::vector<PeerAddress> addresses;
    addresses.reserve(ports.size() + 1);
    for (const int port : ports) addresses.push_back({static_cast<int>(addresses.size()), port, {loopback}});
    addresses.push_back({static_cast<int>(ports.size()), 0, {}});
    const auto manager = manager_of(static_cast<int>(ports.size()));
    manager->set_peer_addresses(addresses);
    pool = std::make_shared<RpcPool>(manager, capacity, idle_limit);
  }

  std::vector<int> start_servers(int count) {
    std::vector<int> ports;
    for (int rank = 0; rank < count; ++rank) {
      const auto manager = manager_of(rank);
      servers.push_back({manager, manager->open(rpc_key)});
      ports.push_back(manager->port());
    }
    return ports;
  }

  void serve() {
    for (int rank = 0; rank < std::ssize(servers); ++rank) {
      Server& server = servers[rank];
      for (ConnectionManager::Arrival& arrival : server.accept_queue->take()) {
        server.clients.emplace_back(std::move(arrival.socket), 100);
        ++server.handshakes;
      }
      for (FramedSocket& client : server.clients) {
        while (const auto request = client.receive())
          replies.push_back({Deadline(delay), &client, answer_of(rank, *request)});
      }
    }
    for (; !replies.empty() && replies.front().due.passed(); replies.pop_front())
      replies.front().to->send(replies.front().bytes);
  }

  RpcFanout query(const std::string& request, int first, int end) const {
    RpcFanout fanout({[](int) { return ""; }, pool}, request);
    for (int rank = first; rank < end; ++rank) fanout.ask(rank);
    return fanout;
  }

  void expect_answers(const std::string& request, int first, int end) {
    RpcFanout fanout = query(request, first, end);
    for (const Deadline deadline(ample); !fanout.silences().empty(); serve()) {
      ASSERT_FALSE(deadline.passed());
      for (const auto& [rank, bytes] : fanout.advance(1ms)) EXPECT_EQ(bytes, answer_of(rank, request));
    }
  }

  std::vector<int> handshakes() const {
    std::vector<int> counts;
    counts.reserve(servers.size());
    for (const Server& server : servers) counts.push_back(server.handshakes);
    return counts;
  }

  /// Returns whether the open connections become so few.
  bool await_at_most_open(std::ptrdiff_t limit) {
    for (const Deadline deadline(ample); !deadline.passed(); std::this_thread::sleep_for(1ms)) {
      serve();
      std::ptrdiff_t open = 0;
      for (const Server& server : servers)
        open += std::ranges::count_if(server.clients, [](const FramedSocket& client) { return !client.error(); });
      if (open <= limit) return true;
    }
    return false;
  }

  std::deque<Server> servers;
  Duration delay{};
  std::deque<Reply> replies;
  std::shared_ptr<RpcPool> pool;
};

TEST_F(Rpc, ManyQueriesTakeOneHandshakeWithEachRank) {
  connect(start_servers(40));
  for (int round = 0; round < 20; ++round) expect_answers(std::to_string(round), 0, 40);
  EXPECT_THAT(handshakes(), testing::Each(1));
}

TEST_F(Rpc, SlowRanksAnswerWithNoSecondHandshake) {
  connect(start_servers(64));
  delay = 400ms;  // Longer than a time slice, with more ranks than are asked at once.
  expect_answers("request", 0, 64);
  EXPECT_THAT(handshakes(), testing::Each(1));
}

TEST_F(Rpc, ThreadsShareAHandshakeAndEachGetsItsOwnAnswers) {
  connect(start_servers(3));
  std::atomic<int> running = 24;  // More than may be unanswered on one connection.
  std::vector<std::jthread> threads;
  for (int thread = running; thread > 0; --thread) {
    threads.emplace_back([&, thread] {
      for (int round = 0; round < 5; ++round) {
        const std::string request = fmt::format("{}.{}", thread, round);
        const auto answers = query(request, 0, 3).advance(ample);
        EXPECT_EQ(answers.size(), 3);
        for (const auto& [rank, bytes] : answers) EXPECT_EQ(bytes, answer_of(rank, request));
      }
      --running;
    });
  }
  for (; running > 0; std::this_thread::sleep_for(1ms)) serve();
  EXPECT_THAT(handshakes(), testing::Each(1));
}

TEST_F(Rpc, AbandonedRequestsNeitherPileUpNorAnswerALaterOne) {
  connect(start_servers(1));
  expect_answers("first", 0, 1);
  for (int round = 0; round < 1000; ++round) EXPECT_TRUE(query("abandoned", 0, 1).advance({}).empty());
  delay = 10ms;
  serve();
  EXPECT_LE(replies.size(), 16);
  expect_answers("last", 0, 1);
  EXPECT_THAT(handshakes(), testing::Each(1));
}

TEST_F(Rpc, AStoppedRankGetsOneHandshakeHoweverOftenItIsAsked) {
  const Descriptor listener = on_loopback(0).listen();  // Only its kernel answers.
  connect({Endpoint::bound_to(listener).port()});
  for (int round = 0; round < 3; ++round) EXPECT_TRUE(query("request", 0, 1).advance(400ms).empty());
  ASSERT_TRUE(await(listener, POLLIN, Deadline(ample)));
  int connections = 0;
  while (Descriptor(accept(listener.get(), nullptr, nullptr))) ++connections;
  EXPECT_EQ(connections, 1);
}

TEST_F(Rpc, ADialWhosePacketsAreLostIsBegunAgain) {
  const SilentPort silent;
  connect({silent.number});
  const auto first = pool->get(0);
  for (const Deadline deadline(ample); pool->get(0) == first; std::this_thread::sleep_for(10ms))
    ASSERT_FALSE(deadline.passed());
  EXPECT_FALSE(first->has_failed());
}

TEST_F(Rpc, AConnectionThatTheServerHasClosedIsMadeAgain) {
  connect(start_servers(2));
  expect_answers("first", 0, 2);
  servers[1].clients.clear();
  expect_answers("second", 0, 2);
  EXPECT_THAT(handshakes(), testing::ElementsAre(1, 2));
}

TEST_F(Rpc, AFullPoolClosesTheLeastRecentlyUsed) {
  connect(start_servers(50), 4);
  for (int rank = 1; rank < 50; ++rank) {
    expect_answers("often", 0, 1);
    expect_answers("once", rank, rank + 1);
  }
  EXPECT_THAT(handshakes(), testing::Each(1));
  EXPECT_TRUE(await_at_most_open(4));
  expect_answers("all at once", 0, 50);  // Those in use may exceed the capacity, until the next query.
  expect_answers("again", 0, 1);
  EXPECT_TRUE(await_at_most_open(4));
}

TEST_F(Rpc, IdleConnectionsAreClosed) {
  connect(start_servers(3), 64, 20ms);
  for (int round = 0; round < 2; ++round) {
    expect_answers("request", 0, 3);
    EXPECT_TRUE(await_at_most_open(0));
  }
}

TEST_F(Rpc, TheServerAnswersPipelinedRequestsOnOneConnectionThoughOthersComeAndStay) {
  const auto manager = manager_of(0);
  const std::string name = "colligo-test-" + random_token();
  const auto answer = [](std::string_view request) { return answer_of(0, request) + std::string(300'000, '.'); };
  RpcServer server(name, {answer, [] { return ample; }});
  server.accept_from(manager->open(rpc_key));
  connect({manager->port()});

  const auto expect_served = [&](RpcConnection& connection, int count) {
    std::deque<std::shared_ptr<RpcConnection::Call>> calls;
    for (int number = 0; number < count; ++number) calls.push_back(connection.call(std::to_string(number)));
    for (const Deadline deadline(ample); !calls.empty(); calls.pop_front()) {
      while (connection.poll(*calls.front()) == RpcConnection::Status::pending && !deadline.passed()) {
        pollfd interest = connection.interest();
        sleep_on({&interest, 1}, deadline.left());
      }
      ASSERT_TRUE(calls.front()->answer == answer(calls.front()->request));
    }
  };
  const auto active = pool->get(0);
  expect_served(*active, 50);
  std::list<RpcConnection> idle;
  for (std::size_t client = 0; client < 3 * RpcServer::max_clients; ++client) {
    expect_served(idle.emplace_back(Socket(Endpoint::abstract(name).dial())), 1);
    if (client % 30 == 0) expect_served(*active, 1);
  }
  EXPECT_TRUE(idle.front().has_failed());
  EXPECT_FALSE(idle.back().has_failed());
}

}  // namespace
}  // namespace colligo::control
