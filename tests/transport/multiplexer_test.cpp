// Many contexts on one TCP connection, between two ranks of this process on loopback.
#include "transport/tcp/multiplexer.hpp"

#include <gmock/gmock.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <filesystem>
#include <random>
#include <thread>

#include "util/deadline.hpp"

namespace colligo::transport {
namespace {

using namespace std::chrono_literals;
using Message = std::vector<std::byte>;
using State = Request::State;
using testing::HasSubstr;

Message message(std::size_t length, std::uint64_t seed) {
  Message bytes(length);
  for (std::size_t i = 0; i < length; ++i) bytes[i] = static_cast<std::byte>(i * 7 + (i >> 8) + (i >> 16) + seed);
  return bytes;
}

/// Memory that kills the process if it is touched after `forbid`.
class Guarded {
 public:
  explicit Guarded(const Message& contents)
      : bytes(static_cast<std::byte*>(
                  mmap(nullptr, contents.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
              contents.size()) {
    put(bytes.data(), contents);
  }
  ~Guarded() { munmap(bytes.data(), bytes.size()); }
  void forbid() const { mprotect(bytes.data(), bytes.size(), PROT_NONE); }

  const Bytes bytes;
};

/// Both ends of one context.
struct Context {
  std::array<std::unique_ptr<Transport>, 2> ends;

  void progress() const {
    for (const auto& end : ends) {
      if (end) end->progress();
    }
  }

  /// Returns the state in which `request` has ended, or `pending` if it is stuck.
  State finish(const Request& request) const {
    for (const Deadline deadline(30s); request.state == State::pending && !deadline.passed();) progress();
    return request.state;
  }

  /// Whether a message gets from rank `from` to the other, with only this context making progress.
  testing::AssertionResult carries(int from, std::size_t length = 1000) const {
    const Message sent = message(length, length + from);
    Message received(length);
    Request send, recv;
    ends[1 - from]->recv(from, received, recv);
    ends[from]->send(1 - from, sent, send);
    if (finish(recv) != State::done || finish(send) != State::done)
      return testing::AssertionFailure() << "recv: " << recv.reason << "; send: " << send.reason;
    return testing::AssertionResult(received == sent);
  }
};

class Multiplexer : public testing::Test {
 protected:
  Multiplexer() {
    std::vector<control::PeerAddress> addresses;
    for (int rank = 0; rank < 2; ++rank) {
      managers[rank] =
          std::make_shared<control::ConnectionManager>(control::ConnectionManager::Setup{rank, "job", "s", 60s});
      multiplexers[rank] = std::make_unique<TcpMultiplexer>(managers[rank], rank);
      addresses.push_back({rank, managers[rank]->port(), {"127.0.0.1"}});
    }
    for (const auto& manager : managers) manager->set_peer_addresses(addresses);
  }

  std::unique_ptr<Transport> open_end(int rank, std::uint64_t id) { return multiplexers[rank]->open(id, {0, 1}); }
  Context open(std::uint64_t id) { return {{open_end(0, id), open_end(1, id)}}; }

  /// This process's sockets that are connected to rank 1's port, which are rank 0's.
  std::vector<int> dialled_sockets() const {
    std::vector<int> found;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      const int descriptor = std::stoi(entry.path().filename());
      sockaddr_in peer{};
      socklen_t size = sizeof peer;
      if (getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &size) == 0 && peer.sin_family == AF_INET &&
          ntohs(peer.sin_port) == managers[1]->port()) {
        found.push_back(descriptor);
      }
    }
    return found;
  }

  std::array<std::shared_ptr<control::ConnectionManager>, 2> managers;
  std::array<std::unique_ptr<TcpMultiplexer>, 2> multiplexers;
};

TEST_F(Multiplexer, MessagesWaitForTheirOwnContextEvenBeforeItIsOpened) {
  constexpr int count = 20;
  const auto length = [](int id, int turn) { return static_cast<std::size_t>((id + turn) % 3 * 20'000); };
  std::vector<Context> contexts(count);
  std::deque<std::pair<Message, Request>> sends;
  for (int id = 0; id < count; ++id) {
    contexts[id].ends[0] = open_end(0, id);
    for (int turn = 0; turn < 3; ++turn) {
      auto& [bytes, request] = sends.emplace_back(message(length(id, turn), 10 * id + turn), Request());
      contexts[id].ends[0]->send(1, bytes, request);
    }
  }
  for (int id = count - 1; id >= 0; --id) {
    contexts[id].ends[1] = open_end(1, id);
    for (int turn = 0; turn < 3; ++turn) {
      Message received(50'000);
      Request recv;
      contexts[id].ends[1]->recv(0, received, recv);
      ASSERT_EQ(contexts[id].finish(recv), State::done);
      received.resize(recv.bytes);
      EXPECT_TRUE(received == message(length(id, turn), 10 * id + turn)) << id << ", " << turn;
    }
  }
  EXPECT_EQ(dialled_sockets().size(), 1);
  contexts.clear();
}

TEST_F(Multiplexer, AFloodIsBoundedBlocksNoOtherContextAndArrivesLater) {
  constexpr std::size_t length = 1 << 20;
  const Message bytes = message(length + 40, 1);
  std::array<Request, 40> sends;
  const Context flooded = open(1), other = open(2);
  for (std::size_t turn = 0; turn < sends.size(); ++turn)
    flooded.ends[0]->send(1, std::span(bytes).subspan(turn, length), sends[turn]);
  for (int turn = 0; turn < 100; ++turn) {
    ASSERT_TRUE(other.carries(turn % 2));
    flooded.progress();
  }
  const auto taken = static_cast<std::size_t>(std::ranges::count(sends, State::done, &Request::state));
  EXPECT_EQ(taken * length, SharedConnection::credit_window);

  for (std::size_t turn = 0; turn < sends.size(); ++turn) {
    Message received(length);
    Request recv;
    flooded.ends[1]->recv(0, received, recv);
    ASSERT_EQ(flooded.finish(recv), State::done);
    EXPECT_TRUE(std::ranges::equal(received, std::span(bytes).subspan(turn, length))) << turn;
  }
  EXPECT_EQ(flooded.finish(sends.back()), State::done);
}

TEST_F(Multiplexer, AFrameWhoseSenderClosesHalfwayArrivesIntact) {
  const Message expected = message(Transport::max_message, 3);
  const Guarded source(expected);
  Message received(expected.size());
  Request send, recv;
  Context closing = open(1);
  const Context other = open(2);
  ASSERT_TRUE(other.carries(0));
  closing.ends[0]->send(1, source.bytes, send);
  ASSERT_EQ(send.state, State::pending);
  closing.ends[0].reset();
  source.forbid();
  closing.ends[1]->recv(0, received, recv);
  EXPECT_TRUE(other.carries(0));
  ASSERT_EQ(closing.finish(recv), State::done);
  EXPECT_TRUE(received == expected);
}

// Such a frame may be encrypted already, though none of it counts as written.
TEST_F(Multiplexer, AFrameWhoseSenderClosesWhileTheSocketIsFullHarmsNoOther) {
  const Message sent = message(100, 3);
  std::deque<Request> sends;
  Context closing = open(1);
  const Context other = open(2);
  ASSERT_TRUE(other.carries(0));
  const int room = 4096;
  setsockopt(dialled_sockets().at(0), SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
  while (sends.empty() || sends.back().state == State::done) closing.ends[0]->send(1, sent, sends.emplace_back());
  closing.ends[0].reset();
  EXPECT_TRUE(other.carries(0));
}

TEST_F(Multiplexer, FramesWhoseReceiverClosesHalfwayAreDropped) {
  const Message sent = message(Transport::max_message, 3);
  const Guarded target(Message(sent.size()));
  Request send, recv;
  Context closing = open(1);
  const Context other = open(2);
  ASSERT_TRUE(other.carries(0));
  closing.ends[1]->recv(0, target.bytes, recv);
  closing.ends[0]->send(1, sent, send);
  while (target.bytes[0] != sent[0]) closing.ends[1]->progress();
  ASSERT_EQ(recv.state, State::pending);
  closing.ends[1].reset();
  target.forbid();
  EXPECT_TRUE(other.carries(0));
  EXPECT_EQ(recv.state, State::pending);
}

TEST_F(Multiplexer, FramesForClosedContextsAreNotKept) {
  const Message sent = message(SharedConnection::credit_window, 0);
  const Context other = open(0);
  for (std::size_t id = 1; id < 2 + SharedConnection::max_early_bytes / sent.size(); ++id) {
    Request send;
    Context half = open(id);
    half.ends[1].reset();
    half.ends[0]->send(1, sent, send);
    ASSERT_TRUE(other.carries(0));
    ASSERT_TRUE(other.carries(0));
    EXPECT_EQ(half.finish(send), State::done);
  }
}

TEST_F(Multiplexer, FramesForContextsThatAreNeverOpenedAreBounded) {
  const Message sent = message(SharedConnection::credit_window, 0);
  std::deque<Request> sends;
  std::vector<std::unique_ptr<Transport>> senders;
  Request recv;
  const Context other = open(0);
  other.ends[1]->recv(0, {}, recv);
  for (std::size_t id = 1; id < 2 + SharedConnection::max_early_bytes / sent.size(); ++id)
    senders.emplace_back(open_end(0, id))->send(1, sent, sends.emplace_back());
  for (const Deadline deadline(30s); recv.state == State::pending && !deadline.passed(); other.progress())
    senders.back()->progress();
  EXPECT_THAT(recv.reason, HasSubstr("groups that this rank does not have"));
}

TEST_F(Multiplexer, ATooLongMessageBreaksOnlyItsOwnContext) {
  const Message sent = message(100'000, 0);
  Message received(sent.size() - 1);
  const Context other = open(0);
  for (const bool posted_first : {true, false}) {
    Request send, recv;
    const Context broken = open(posted_first ? 1 : 2);
    if (posted_first) broken.ends[1]->recv(0, received, recv);
    broken.ends[0]->send(1, sent, send);
    EXPECT_TRUE(other.carries(0));
    EXPECT_TRUE(other.carries(0));
    if (!posted_first) broken.ends[1]->recv(0, received, recv);
    EXPECT_EQ(broken.finish(recv), State::broken);
    EXPECT_THAT(recv.reason, HasSubstr("too long"));
    EXPECT_TRUE(other.carries(0));
  }
}

TEST_F(Multiplexer, ABrokenSocketFailsItsContextsAndLaterOnesConnectAgain) {
  for (int round = 0; round < 4; ++round) {
    const int first = round % 2;
    const Context before = open(std::uint64_t{2} * round), after = open(std::uint64_t{2} * round + 1);
    ASSERT_TRUE(before.carries(first));
    ASSERT_EQ(dialled_sockets().size(), 1);
    shutdown(dialled_sockets().front(), SHUT_RDWR);
    if (round < 2) {  // In the other rounds nobody has noticed yet when the next context begins.
      Request recv;
      before.ends[first]->recv(1 - first, {}, recv);
      EXPECT_EQ(before.finish(recv), State::broken);
    }
    EXPECT_TRUE(after.carries(first));
    EXPECT_TRUE(after.carries(1 - first));
    // The first context may have lost frames, so it must not go on over the new socket.
    EXPECT_FALSE(before.carries(first));
  }
}

TEST_F(Multiplexer, WhatAPeerSentBeforeItEndedIsDelivered) {
  const Message sent = message(5000, 1);
  Context first = open(1), second = open(2);
  ASSERT_TRUE(first.carries(0));
  Request send;
  second.ends[1]->send(0, sent, send);
  ASSERT_EQ(send.state, State::done);
  first.ends[1].reset();
  second.ends[1].reset();
  multiplexers[1].reset();

  Message received(sent.size());
  Request recv;
  first.ends[0]->recv(1, received, recv);
  EXPECT_EQ(first.finish(recv), State::broken);
  EXPECT_FALSE(first.ends[0]->hears(1));
  for (const State expected : {State::done, State::broken}) {
    second.ends[0]->recv(1, received, recv = {});
    EXPECT_EQ(second.finish(recv), expected);
  }
  EXPECT_TRUE(received == sent);
}

TEST_F(Multiplexer, ASenderThatEndsWithAnotherContextsFrameUnreadLosesNothing) {
  Context main = open(1), skipped = open(2);
  ASSERT_TRUE(main.carries(0));
  Request stray;
  skipped.ends[1]->send(0, {}, stray);
  skipped.ends[0].reset();

  // More than the receiver's kernel takes before it is read, and less than the sender's does.
  const Message sent = message(400'000, 1);
  Message received(sent.size());
  Request send, recv;
  main.ends[0]->send(1, sent, send);
  std::jthread receiver([&] {
    std::this_thread::sleep_for(50ms);
    main.ends[1]->recv(0, received, recv);
    while (recv.state == State::pending) main.ends[1]->progress();
  });
  while (send.state == State::pending) main.ends[0]->progress();
  main.ends[0]->linger();
  main.ends[0].reset();
  multiplexers[0].reset();
  receiver.join();
  EXPECT_TRUE(received == sent) << recv.reason;
}

// Each thread sleeps without a short limit, so a lost wake-up fails the test.
TEST_F(Multiplexer, ThreadsExchangeAtOnceWhileOthersCloseAmidTransfers) {
  const auto wait = [](Transport& transport, const Request& request) {
    for (const Deadline deadline(60s); request.state == State::pending;) {
      if (deadline.passed()) return false;
      if (!transport.progress() && request.state == State::pending) transport.sleep(deadline.left());
    }
    return request.state == State::done;
  };
  const auto exchange = [&](int rank, int id) {
    const auto transport = open_end(rank, id);
    std::mt19937 random(id);
    for (int turn = 0; turn < 150; ++turn) {
      const std::size_t length = random() % (std::size_t{1} << random() % 22);
      // Context 0 sends one way only, so that it needs frames of credit.
      const unsigned senders = id == 0 ? 1 : 1 + random() % 3;
      const Message sent = message(length, id + turn + rank);
      Message received(length);
      Request send, recv;
      const bool sends = (senders >> rank & 1) != 0, receives = (senders >> (1 - rank) & 1) != 0;
      if (sends) transport->send(1 - rank, sent, send);
      if (receives) transport->recv(1 - rank, received, recv);
      ASSERT_TRUE((!sends || wait(*transport, send)) && (!receives || wait(*transport, recv)));
      ASSERT_TRUE(!receives || received == message(length, id + turn + 1 - rank));
    }
  };
  const auto abandon = [&](int rank) {
    std::mt19937 random(rank);
    const Message contents = message(1 << 20, rank);
    for (int id = 100; id < 140; ++id) {
      const Guarded source(contents), target(contents);
      Request send, recv;
      auto transport = open_end(rank, id);
      transport->recv(1 - rank, target.bytes, recv);
      transport->send(1 - rank, source.bytes, send);
      for (auto steps = random() % 8; steps > 0; --steps, std::this_thread::sleep_for(100us)) transport->progress();
      transport.reset();
      source.forbid();
      target.forbid();
      std::this_thread::sleep_for(1ms);
    }
  };
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < 2; ++rank) {
    for (int id = 0; id < 4; ++id) threads.emplace_back(exchange, rank, id);
    threads.emplace_back(abandon, rank);
  }
}

}  // namespace
}  // namespace colligo::transport
