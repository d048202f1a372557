// Striping between two ranks in one process. Their "cards" are addresses of the loopback interface.
#include "transport/tcp/striping.hpp"

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "control/endpoint.hpp"
#include "util/deadline.hpp"

namespace colligo::transport {
namespace {

using namespace std::chrono_literals;
using Message = std::vector<std::byte>;

/// Sends 200 messages of 256 KiB, one after another, over paths with these rates in bytes a second. Returns the time
/// that all but the first 20 took, over the least possible.
double relative_time(const std::vector<double>& rates) {
  constexpr std::size_t length = 256 << 10;
  Balancer balancer;
  Balancer::Backlogs backlogs;
  std::fill_n(backlogs.begin(), rates.size(), 0);
  double total = 0;
  for (int message = 0; message < 200; ++message) {
    const Stripes stripes = balancer.split(length, backlogs);
    EXPECT_EQ(std::accumulate(stripes.begin(), stripes.begin() + std::ssize(rates), std::size_t{0}), length);
    double slowest = 0;
    for (int path = 0; path < std::ssize(rates); ++path) {
      balancer.record(path, stripes[path], stripes[path] / rates[path]);
      slowest = std::max(slowest, stripes[path] / rates[path]);
    }
    if (message >= 20) total += slowest;
  }
  return total / (180 * length / std::accumulate(rates.begin(), rates.end(), 0.0));
}

TEST(Balancer, PathsAreUsedInProportionToTheirRates) {
  EXPECT_LT(relative_time({60e6, 60e6}), 1.03);
  EXPECT_LT(relative_time({60e6, 20e6}), 1.1);
  EXPECT_LT(relative_time({6e6, 60e6}), 1.08);
  EXPECT_LT(relative_time({60e6, 60e6, 60e6, 60e6}), 1.1);
}

TEST(Balancer, AVerySlowPathCostsNextToNothing) {
  EXPECT_LT(relative_time({60e6, 0.6e6}), 1.05);
  EXPECT_LT(relative_time({0.6e6, 60e6}), 1.05);
}

// Other peers' traffic fills the cards' queues, so every stripe takes the same time, whatever its length.
TEST(Balancer, EqualCardsThatAreSharedWithOtherPeersEndUpWithEqualStripes) {
  constexpr std::size_t length = 256 << 10;
  for (const std::size_t first : {length / 3, length * 2 / 5, length * 2 / 3}) {
    Balancer balancer;
    Stripes stripes{static_cast<std::uint32_t>(first), static_cast<std::uint32_t>(length - first)};
    for (int message = 0; message < 100; ++message) {
      for (const int path : {0, 1}) balancer.record(path, stripes[path], 0.006);
      stripes = balancer.split(length, {0, 0});
    }
    EXPECT_EQ(stripes, (Stripes{length / 2, length / 2})) << first;
  }
}

TEST(Balancer, APathWithABacklogGetsLessAndAnUnusableOneNothing) {
  Balancer balancer;
  for (const int path : {0, 1, 2}) balancer.record(path, 50e6, 0.5);
  EXPECT_EQ(balancer.split(256 << 10, {0, std::nullopt, 128 << 10}), (Stripes{192 << 10, 0, 64 << 10}));
}

Message random_message(std::size_t length, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  Message message(length);
  std::ranges::generate(message, [&] { return static_cast<std::byte>(random()); });
  return message;
}

class Striping : public testing::Test {
 protected:
  Striping() {
    std::vector<control::PeerAddress> addresses;
    for (int rank = 0; rank < 2; ++rank) {
      managers[rank] =
          std::make_shared<control::ConnectionManager>(control::ConnectionManager::Setup{rank, "job", "s", 60s});
      addresses.push_back({rank, managers[rank]->port(), {"127.0.0.1", "127.0.0.2", "127.0.0.3"}});
    }
    for (const auto& manager : managers) manager->set_peer_addresses(addresses);
  }

  /// Path 2 cannot be made, since its local address is no address of this host.
  std::unique_ptr<TcpStriping> striping(int rank) {
    return std::make_unique<TcpStriping>(managers[rank], rank, [](auto&&...) {
      return std::vector<control::PathAddresses>{
          {"127.0.0.2", {"127.0.0.2"}}, {"::2", {"127.0.0.2"}}, {"127.0.0.3", {"127.0.0.3"}}};
    });
  }

  static bool finish(const std::array<std::unique_ptr<Transport>, 2>& ends, const Request& request) {
    for (const Deadline deadline(60s); request.state == Request::State::pending && !deadline.passed();) {
      for (const auto& end : ends) end->progress();
    }
    return request.state == Request::State::done;
  }

  /// The bytes that rank 1's sockets at `address` have delivered.
  std::uint64_t delivered_from(const std::string& address) const {
    std::uint64_t bytes = 0;
    for (int number = 3; number < 256; ++number) {
      const control::Socket socket{Descriptor(dup(number))};
      const std::optional<TcpState> state = socket ? tcp_state(socket) : std::nullopt;
      if (!state) continue;
      const auto local = control::Endpoint::bound_to(socket);
      if (local.host() == address && local.port() == managers[1]->port())
        bytes = std::max(bytes, state->acknowledged);  // The copy may be met again.
    }
    return bytes;
  }

  std::array<std::shared_ptr<control::ConnectionManager>, 2> managers;
};

TEST_F(Striping, MessagesOfEveryKindOfLengthArriveWholeAndInOrder) {
  const std::array stripings{striping(0), striping(1)};
  const std::array ends{stripings[0]->open(1, {0, 1}), stripings[1]->open(1, {0, 1})};
  constexpr std::size_t announcement = TcpStriping::announcement_bytes;
  constexpr std::size_t least = TcpStriping::least_striped;
  const std::vector<std::size_t> lengths{300'001, 0, announcement, least - 1, least, announcement + 1, 100'000, 1};

  // Loopback is never busy, so a further path is sure to get only its first stripe. Before that, it has carried the
  // handshake and a test message of 12 KiB.
  const auto all_paths_used = [&] {
    return delivered_from("127.0.0.2") > 16 << 10 && delivered_from("127.0.0.3") > 16 << 10;
  };
  for (int turn = 0; turn < 10 || !all_paths_used(); ++turn) {
    ASSERT_LT(turn, 2000) << "a path carries nothing";
    const int from = turn % 2;
    std::vector<Message> sent, received;
    std::vector<Request> sends(lengths.size()), recvs(lengths.size());
    for (std::size_t i = 0; i < lengths.size(); ++i) {
      ends[from]->send(1 - from, sent.emplace_back(random_message(lengths[i], (turn * 100UL) + i)), sends[i]);
      ends[1 - from]->recv(from, received.emplace_back(lengths[i] + (turn % 3 * 50UL)), recvs[i]);
    }
    for (std::size_t i = 0; i < lengths.size(); ++i) {
      ASSERT_TRUE(finish(ends, sends[i]) && finish(ends, recvs[i])) << sends[i].reason << recvs[i].reason;
      ASSERT_EQ(recvs[i].bytes, lengths[i]);
      sent[i].resize(received[i].size());  // Nothing is written beyond the message.
      ASSERT_TRUE(received[i] == sent[i]) << "turn " << turn << ", length " << lengths[i];
    }
  }
}

TEST_F(Striping, AWrongAnnouncementBreaksTheRecv) {
  TcpMultiplexer sender(managers[0], 0);  // It sends announcements as they are.
  const auto receiver = striping(1);
  std::uint64_t context = 0;
  // Too long for the buffer; too long, with a sum that wraps round in 32 bits; too short; on a path that does not
  // exist; and longer than the stripe that follows.
  for (const Stripes stripes : {Stripes{1001}, Stripes{UINT32_MAX, 101}, Stripes{}, Stripes{100, 100}, Stripes{101}}) {
    ++context;
    const std::array ends{sender.open(context, {0, 1}), receiver->open(context, {0, 1})};
    Message announcement(TcpStriping::announcement_bytes), stripe(100), buffer(1000);
    std::memcpy(announcement.data(), stripes.data(), sizeof stripes);
    Request first, second, recv;
    ends[0]->send(1, announcement, first);
    ends[0]->send(1, stripe, second);
    ends[1]->recv(0, buffer, recv);
    finish(ends, recv);
    EXPECT_EQ(recv.state, Request::State::broken) << "case " << context;
  }
}

}  // namespace
}  // namespace colligo::transport
