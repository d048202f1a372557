// Wildcards, probes, sendrecv, and waiting for several calls.
#include <future>
#include <list>
#include <random>
#include <thread>

#include "p2p/matcher.hpp"
#include "support/bare_protocol.hpp"
#include "support/ranks.hpp"

namespace colligo::test {
namespace {

constexpr std::size_t rendezvous_count = 100'001;

TEST(Matcher, AgreesWithASearchOfTwoListsInOrder) {
  struct Entry {
    int source;
    std::int64_t tag;
    const void* item;
  };
  const auto take_first = [](std::list<Entry>& list, int source, std::int64_t tag) -> const void* {
    const auto found = std::ranges::find_if(list, [&](const Entry& entry) {
      return (entry.source == source || entry.source == any_source || source == any_source) &&
             (entry.tag == tag || entry.tag == any_tag || tag == any_tag);
    });
    if (found == list.end()) return nullptr;
    const void* item = found->item;
    list.erase(found);
    return item;
  };

  for (const int tags : {2, 20, 2000}) {
    std::mt19937 random(tags);
    std::list<IdleRequest> requests;
    p2p::Matcher matcher;
    std::list<Entry> posted;
    std::list<Entry> unexpected;
    for (std::uint64_t step = 0; step < 6000; ++step) {
      auto source = static_cast<int>(random() % 3);
      auto tag = static_cast<std::int64_t>(random() % tags) - 1;
      if (random() % 10 < (step / 500 % 2 == 0 ? 2 : 8)) {  // Now one list grows, and now the other.
        const void* expected = take_first(posted, source, tag);
        ASSERT_EQ(matcher.take_posted(source, tag), expected);
        if (expected == nullptr)
          unexpected.push_back(
              {source, tag, &matcher.add_unexpected({.source = static_cast<std::uint16_t>(source), .tag = tag}, {})});
        continue;
      }
      if (random() % 4 == 0) source = any_source;
      if (random() % 4 == 0) tag = any_tag;
      p2p::Unexpected* message = matcher.find_unexpected(source, tag);
      ASSERT_EQ(message, take_first(unexpected, source, tag));
      if (message != nullptr) {
        matcher.erase(*message);
        continue;
      }
      p2p::Request& recv = requests.emplace_back(p2p::Transfer{p2p::Operation::recv, source, tag, {}, {}, {}});
      recv.serial = step;
      matcher.post(recv);
      posted.push_back({source, tag, &recv});
    }
  }
}

TEST(Messages, WithAnyTagArriveInTheOrderOfTheirSending) {
  on_ranks({.size = 3}, [](const Group& world) {
    constexpr int each = 40;
    const auto message = [](int from, int i) {
      return pattern(i % 4 == 1 ? rendezvous_count : 500UL * i, 100 * from + i);
    };
    const auto tag_of = [](int i) { return std::int64_t{i % 7 - 3} << 40; };
    if (world.rank() != 0) {
      for (int i = 0; i < each; ++i) {
        const std::vector<std::int32_t> data = message(world.rank(), i);
        world.send(data, 0, {.tag = tag_of(i)});
      }
      return;
    }
    std::array<int, 3> next{};
    std::vector<std::int32_t> buffer(rendezvous_count);
    for (int i = 0; i < 2 * each; ++i) {
      const auto [source, bytes, tag] = world.recv(buffer, i < 10 ? 2 : any_source, {.tag = any_tag});
      const int index = next.at(source)++;
      ASSERT_EQ(tag, tag_of(index));
      ASSERT_TRUE(std::ranges::equal(std::span(buffer).first(bytes / sizeof buffer[0]), message(source, index)));
    }
    EXPECT_TRUE(throws([&] { world.send(buffer, 0, {.tag = any_tag}); }, "InvalidArgument", {}, "not any_tag"));
  });
}

TEST(Messages, AProbeDescribesTheNextMessageAndLeavesIt) {
  on_ranks({.size = 2}, [](const Group& world) {
    for (const std::size_t count : {std::size_t{0}, std::size_t{9000}, rendezvous_count}) {
      const auto tag = static_cast<std::int64_t>(count) + 1;
      std::vector<std::int32_t> data = pattern(count, 0);
      if (world.rank() == 0) {
        line_up();
        world.send(data, 1, {.tag = tag});
        line_up();
        continue;
      }
      EXPECT_FALSE(world.try_probe(any_source, {.tag = any_tag}));
      line_up();
      const Received found = world.probe(any_source, {.tag = any_tag});
      EXPECT_EQ(std::tuple(found.source, found.bytes, found.tag), std::tuple(0, count * sizeof data[0], tag));
      EXPECT_FALSE(world.try_probe(0, {.tag = -1}));
      EXPECT_EQ(world.try_probe(0, {.tag = tag}).value_or(Received()).source, 0);
      data.assign(found.bytes / sizeof data[0], 0);
      world.recv(data, found.source, {.tag = found.tag});
      EXPECT_EQ(data, pattern(count, 0));
      line_up();
    }
    if (world.rank() == 0) return;
    EXPECT_TRUE(throws([&] { world.probe(2); }, "InvalidArgument", {}, "probe: source 2 is out of range"));
    EXPECT_TRUE(throws([&] { world.probe(0, {.tag = any_tag}); }, "PeerLost", {0}, "probe on 1 from 0 with any tag"));
    EXPECT_TRUE(throws([&] { world.try_probe(); }, "PeerLost", {0}, "has left"));
  });
}

TEST(Messages, SendrecvShiftsDataAroundARing) {
  for (const int size : {1, 2, 3}) {
    on_ranks({.size = size}, [](const Group& world) {
      const int next = (world.rank() + 1) % world.size();
      const int previous = (world.rank() + world.size() - 1) % world.size();
      for (const std::size_t count : {std::size_t{1}, std::size_t{32'768}, 3 * rendezvous_count}) {
        std::vector<std::int32_t> sent = pattern(count, world.rank());
        std::vector<std::int32_t> received(count);
        EXPECT_TRUE(throws([&] { world.sendrecv(sent, next, sent, previous); }, "InvalidArgument", {}, "overlap"));
        EXPECT_TRUE(throws([&] { world.sendrecv(sent, next, received, 9); }, "InvalidArgument", {}, "source 9"));
        EXPECT_EQ(world.sendrecv(sent, next, received, previous, {.tag = 3}).source, previous);
        EXPECT_EQ(received, pattern(count, previous));
      }
    });
  }
}

TEST(Messages, SendrecvThatBothRanksGetWrongIsAnErrorAndNoHang) {
  on_ranks({.size = 2}, [](const Group& world) {
    const std::vector<std::int32_t> sent = pattern(rendezvous_count, world.rank());
    std::vector<float> received(rendezvous_count);
    const Caught error = caught([&] { world.sendrecv(sent, 1 - world.rank(), received, 1 - world.rank()); });
    EXPECT_NE(error.text.find("is int32, but the buffer is float32"), std::string::npos) << error.text;
    EXPECT_NE(world.error(), nullptr);
  });
}

TEST(Messages, ShortOnesAreBufferedUpToTheSendersCreditWhileTheReceiverIsElsewhere) {
  for (const auto& [size, count, messages] :
       {std::tuple(2, 32'000, 4), std::tuple(6, 1, 2600), std::tuple(3, 250, 460)}) {
    on_ranks({.size = size, .hosts = std::vector<int>(size)}, [count = count, messages = messages](const Group& world) {
      for (int i = 0; world.rank() == 0 && i < messages; ++i) {
        const std::vector<std::int32_t> sent = pattern(count, i);
        world.send(sent, 1);
      }
      line_up();
      std::vector<std::int32_t> received(count);
      for (int i = 0; world.rank() == 1 && i < messages; ++i) {
        world.recv(received, 0);
        ASSERT_EQ(received, pattern(count, i));
      }
    });
  }
}

TEST(Works, TestMovesMessagesButReleasesNoOwner) {
  on_ranks({.size = 1}, [](const Group& world) {
    const std::vector<std::int32_t> sent = pattern(3, 0);
    std::vector<std::int32_t> received(3);
    std::promise<std::thread::id> releaser;
    const auto release = [&](const void*) { releaser.set_value(std::this_thread::get_id()); };
    const Work recv = world.recv_async(received, 0, {.owner = std::shared_ptr<const void>(nullptr, release)});
    world.send(sent, 0);
    while (!recv.test()) continue;
    EXPECT_EQ(received, sent);
    EXPECT_NE(releaser.get_future().get(), std::this_thread::get_id());
    world.shutdown();
  });
}

TEST(Works, WaitAnyReturnsTheOneThatCanCompleteOfAnyKindAndGroup) {
  on_ranks({.size = 2}, [](const Group& world) {
    const Group other = world.subgroup({0, 1});
    const std::vector<std::int32_t> sent = pattern(rendezvous_count, 1);
    std::array<std::vector<std::int32_t>, 2> received;
    received.fill(std::vector<std::int32_t>(sent.size()));
    if (world.rank() == 1) {
      const std::array<std::function<void()>, 3> steps{[&] { other.send(sent, 0); }, [&] { world.barrier(); },
                                                       [&] { world.send(sent, 0); }};
      for (const auto& step : steps) std::this_thread::sleep_for(30ms), step(), line_up();
      return;
    }
    std::vector works{world.recv_async(received[0]), world.barrier_async().then([] {}), other.recv_async(received[1])};
    for (; !works.empty(); works.pop_back(), line_up()) ASSERT_EQ(wait_any(works), works.size() - 1);
    EXPECT_TRUE(received[0] == sent && received[1] == sent);
    EXPECT_TRUE(throws([&] { wait_any(works); }, "InvalidArgument", {}, "at least one"));
  });
}

TEST(Works, WaitAllWaitsForEveryCallBeforeItThrowsTheFirstError) {
  on_ranks({.size = 2}, [](const Group& world) {
    std::vector<std::int32_t> data = pattern(rendezvous_count, world.rank());
    if (world.rank() == 1) return std::this_thread::sleep_for(30ms), world.send(data, 0);
    const std::array works{Work(), world.recv_async(data, 5), world.recv_async(data, 1), world.send_async(data, 7)};
    EXPECT_TRUE(throws([&] { wait_all(works); }, "InvalidArgument", {}, "source 5"));
    EXPECT_EQ(data, pattern(rendezvous_count, 1));
  });
}

}  // namespace
}  // namespace colligo::test
