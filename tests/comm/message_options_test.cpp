// Cancelling, and the options of messages that follow MPI: synchronous sends, reserving probes and lenient messages.
#include <thread>

#include "support/bare_protocol.hpp"
#include "support/ranks.hpp"

namespace colligo::test {
namespace {

constexpr std::array<std::size_t, 4> eager_and_rendezvous{0, 3, 12'000, 300'000};

TEST(MessageOptions, ASynchronousSendWaitsForItsRecv) {
  on_ranks({.size = 2}, [](const Group& world) {
    for (const std::size_t count : eager_and_rendezvous) {
      const auto sent = pattern(count, 1);
      if (world.rank() == 0) {
        const Work send = world.send_async(sent, 1, {.synchronous = true});
        world.barrier();
        EXPECT_FALSE(send.wait(50ms));
        world.barrier();
        send.wait();
      } else {
        EXPECT_EQ(world.probe(0).bytes, count * sizeof(int));
        world.barrier();
        world.barrier();
        std::vector<std::int32_t> received(count);
        world.recv(received, 0);
        EXPECT_EQ(received, sent);
      }
    }
  });
}

TEST(MessageOptions, AReservedMessageGoesOnlyToItsTicket) {
  on_ranks({.size = 2}, [](const Group& world) {
    for (const std::size_t count : eager_and_rendezvous) {
      const std::array messages{pattern(count, 1), pattern(count, 2), pattern(count, 3)};
      if (world.rank() == 0) {
        std::this_thread::sleep_for(20ms);  // So that the first probe is usually posted before its message.
        std::array<Work, 3> sends;
        for (int i = 0; i < 3; ++i) sends[i] = world.send_async(messages[i], 1, {.tag = 7});
        wait_all(sends);
      } else {
        Envelope first;
        Envelope second;
        EXPECT_EQ(world.probe(any_source, {.tag = any_tag, .reserve = true, .envelope = &first}).tag, 7);
        while (!world.try_probe(0, {.tag = 7, .reserve = true, .envelope = &second})) std::this_thread::yield();
        std::vector<std::int32_t> received(count);
        for (const auto& [ticket, index] : {std::pair{0U, 2}, {second.ticket, 1}, {first.ticket, 0}}) {
          world.recv(received, 0, {.tag = 7, .ticket = ticket});
          EXPECT_EQ(received, messages[index]);
          EXPECT_FALSE(world.try_probe(any_source, {.tag = any_tag}));
        }
        EXPECT_TRUE(
            throws([&] { world.recv(received, 0, {.ticket = first.ticket}); }, "InvalidArgument", {}, "ticket"));
        EXPECT_TRUE(throws([&] { world.probe(0, {.reserve = true}); }, "InvalidArgument", {}, "envelope"));
      }
      world.barrier();
    }
  });
}

TEST(MessageOptions, OnlyAnUnmatchedRecvIsCancelled) {
  on_ranks({.size = 2}, [](const Group& world) {
    const int peer = 1 - world.rank();
    std::vector<std::int32_t> untouched(4, -1);
    std::vector<std::int32_t> received(4);
    const Work first = world.recv_async(untouched, peer);
    const Work second = world.recv_async(received, peer);
    first.cancel();
    EXPECT_TRUE(first.cancelled());
    EXPECT_TRUE(throws([&] { first.wait(); }, "Aborted", {}, "cancelled"));
    const Work barrier = world.barrier_async();
    barrier.cancel();
    barrier.wait();

    const auto sent = pattern(4, world.rank());
    world.send(sent, peer, {.synchronous = true});
    world.barrier();
    second.cancel();
    second.wait();
    EXPECT_FALSE(second.cancelled());
    EXPECT_EQ(received, pattern(4, peer));
    EXPECT_EQ(untouched, std::vector<std::int32_t>(4, -1));
  });
}

TEST(MessageOptions, ASendIsEitherCancelledOrReceived) {
  on_ranks({.size = 2}, [](const Group& world) {
    enum Receiver { absent, racing, reserved };
    for (int round = 0; round < 30; ++round) {
      const auto receiver = static_cast<Receiver>(round % 3);
      const auto sent = pattern(eager_and_rendezvous[round % 4], round);
      std::vector<std::int32_t> received(sent.size());
      std::array cancelled{false};
      Envelope envelope;
      Work work;
      if (world.rank() == 0) work = world.send_async(sent, 1, {.synchronous = true});
      if (world.rank() == 1 && receiver == reserved) world.probe(0, {.reserve = true, .envelope = &envelope});
      world.barrier();
      if (world.rank() == 0) {
        work.cancel();
        wait_any(std::array{work});
        cancelled[0] = work.cancelled();
      } else if (receiver != absent) {
        work = world.recv_async(received, 0, {.ticket = envelope.ticket});
      }
      world.broadcast(cancelled, 0);
      EXPECT_TRUE(receiver == racing || cancelled[0] == (receiver == absent));
      if (world.rank() == 1 && receiver != absent) {
        cancelled[0] ? work.cancel() : work.wait();
        EXPECT_TRUE(cancelled[0] ? work.cancelled() : received == sent);
      }
      EXPECT_FALSE(world.try_probe(any_source, {.tag = any_tag}));
      world.barrier();
    }
  });
}

TEST(MessageOptions, ALenientRecvStoresWhatFitsAndLearnsTheSignature) {
  on_ranks({.size = 2}, [](const Group& world) {
    for (const std::size_t count : eager_and_rendezvous) {
      const auto sent = pattern(count + 2, 5);
      if (world.rank() == 0) {
        const Label label{.signature = 0xbeef};
        world.send(sent, 1, {.label = &label});
        continue;
      }
      std::vector<std::int32_t> received(count + 2, -1);
      Envelope envelope;
      const Buffer half = std::span(received).first(count / 2);
      EXPECT_EQ(world.recv(half, 0, {.lenient = true, .envelope = &envelope}).bytes, sent.size() * sizeof(int));
      EXPECT_EQ(envelope.signature, 0xbeef);
      std::vector<std::int32_t> expected(count + 2, -1);
      std::copy_n(sent.begin(), count / 2, expected.begin());
      EXPECT_EQ(received, expected);
    }
  });
}

TEST(MessageOptions, LenientShortSendsStayBuffered) {
  on_ranks({.size = 2}, [](const Group& world) {
    constexpr int messages = 400;  // Three times the ordinary credit.
    for (int i = 0; i < messages; ++i) {
      const auto sent = pattern(1000, i + world.rank());
      world.send(sent, 1 - world.rank(), {.lenient = true});
    }
    std::vector<std::int32_t> received(1000);
    for (int i = 0; i < messages; ++i) {
      world.recv(received, 1 - world.rank());
      ASSERT_EQ(received, pattern(1000, i + 1 - world.rank()));
    }
  });
}

// One member may use a new group while another is still creating it. Here both ends are contexts of one rank.
TEST(MessageOptions, ASendCanBeCancelledBeforeItsReceiverHasCreatedTheGroup) {
  const shm::Segment memory = shm::map_memory(shm::create_memory(shm::RingLayout(nullptr, 1).bytes()));
  const std::vector members{0};
  IdleRequest send({.operation = p2p::Operation::send,
                    .peer = 0,
                    .tag = 0,
                    .buffer = {},
                    .timeout = {},
                    .device = {},
                    .synchronous = true});
  PlainContext sender(0, members);
  PlainContext receiver(0, members);
  p2p::Protocol protocol({0, 1, members, {memory.get(), 1}});
  protocol.open(sender);
  protocol.open(receiver);
  protocol.connect(sender, {receiver.id()});
  const auto settle = [&] {
    while (protocol.progress()) continue;
  };

  protocol.add(sender, send);
  protocol.start(send);
  settle();
  const std::exception_ptr cancellation = std::make_exception_ptr(Error("cancelled"));
  protocol.cancel(send, cancellation);
  EXPECT_NO_THROW(settle());
  protocol.connect(receiver, {sender.id()});
  settle();
  EXPECT_FALSE(protocol.has_pending());
  EXPECT_EQ(send.error, cancellation);
}

TEST(MessageOptions, LenientReceivesMayOverlapAndOutliveTheirSource) {
  on_ranks({.size = 2}, [](const Group& world) {
    const Group pair = world.subgroup({0, 1});
    const Group other = world.subgroup({0, 1});
    if (world.rank() == 1) {
      pair.shutdown();
      other.shutdown();
      return world.barrier();
    }
    std::array<std::int32_t, 2> buffer{};
    const Work named = pair.recv_async(buffer, 1, {.lenient = true});
    const Work wild = pair.recv_async(buffer, any_source, {.tag = 1, .lenient = true});
    world.barrier();
    std::this_thread::sleep_for(600ms);  // Long enough for the news to come from another host.
    for (const Work& work : {named, wild}) {
      work.cancel();
      EXPECT_TRUE(work.cancelled());
    }
    // Nothing can cancel a blocking recv, so it fails at once. The timeout of another names the same cause.
    EXPECT_TRUE(throws([&] { other.recv(buffer, 1, {.lenient = true}); }, "PeerLost", {1}, "has left the group"));
    const Work timed = pair.recv_async(buffer, 1, {.timeout = 1s, .lenient = true});
    EXPECT_TRUE(throws([&] { timed.wait(); }, "PeerLost", {1}, "has left the group"));
  });
}

}  // namespace
}  // namespace colligo::test
