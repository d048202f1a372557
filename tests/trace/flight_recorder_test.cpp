#include "trace/flight_recorder.hpp"

#include <gmock/gmock.h>

#include <thread>

#include "support/ranks.hpp"

namespace colligo::test {
namespace {

using testing::ElementsAre;
using testing::EndsWith;
using trace::Entry;
using trace::Verb;

constexpr const char* opening = "\n  the last calls of this process in the group:\n    ";

TEST(Entry, DescribesThisRanksPartOfEachKind) {
  std::vector<float> one(3);
  std::vector<float> all(6);
  const auto text = [](const Call& call) { return Entry::of(call, false).text(); };
  EXPECT_EQ(text({}), "barrier");
  EXPECT_EQ(text({Kind::broadcast, one, {}, {}, 32'767}), "broadcast float32[3] root 32767");
  EXPECT_EQ(text({Kind::reduce, {}, one, Op::max, 1}), "reduce float32[3] max root 1");
  EXPECT_EQ(text({Kind::all_reduce, one, one, Op::avg}), "all_reduce float32[3] avg");
  EXPECT_EQ(text({Kind::gather, all, one}), "gather float32[3] root 0");
  EXPECT_EQ(text({Kind::all_gather, all, one}), "all_gather float32[3]");
  EXPECT_EQ(text({Kind::scatter, one, {}, {}, 1}), "scatter float32[3] root 1");
  EXPECT_EQ(text({Kind::reduce_scatter, one, all}), "reduce_scatter float32[3] sum");
  EXPECT_EQ(text({Kind::all_to_all, all, all}), "all_to_all float32[6]");
  EXPECT_EQ(text({Kind::all_to_all, all, std::vector<ConstBuffer>{one, all}}), "all_to_all float32[9]");
  EXPECT_EQ(Entry::of({Kind::gather, all, one, {}, -5}, true).text(), "gather (refused)");
  EXPECT_EQ(Entry::of_message(true, one, 2, -7).text(), "send float32[3] to 2, tag -7");
  EXPECT_EQ(Entry::of_message(false, all, any_source, 0).text(), "recv float32[6] from any");
}

TEST(FlightRecorder, FoldsRepeatsAndKeepsMessagesInTheirPlaces) {
  trace::FlightRecorder recorder;
  std::vector<std::int8_t> data(2);
  const Entry barrier = Entry::of(Call{}, false);
  const Entry send = Entry::of_message(true, data, 1, 0);
  recorder.begin(0, Entry::forming());
  EXPECT_EQ(recorder.quote(), "");
  for (int number = 1; number <= 1000; ++number) recorder.begin(number, barrier);
  recorder.post(1000, send, true);
  recorder.post(1000, send, true);
  recorder.begin(1001, barrier);
  recorder.post(1001, send, true);
  EXPECT_THAT(recorder.last_calls(9), ElementsAre("calls 1-1000: barrier", "2 times: send int8[2] to 1",
                                                  "call 1001: barrier", "send int8[2] to 1"));
  EXPECT_THAT(recorder.last_calls(2), ElementsAre("call 1001: barrier", "send int8[2] to 1"));
}

TEST(Ring, NeverShowsAReaderAMixOfTwoRuns) {
  constexpr std::int64_t total = 200'000;
  trace::CallHistory ring;
  std::atomic<bool> written = false;
  std::thread writer([&] {
    for (std::int64_t n = 1; n <= total; ++n) {
      ring.add(Entry::pack(Verb::send, {}, {}, {}, static_cast<int>(n), 3 * n, -n), n, true);
    }
    written = true;
  });
  std::int64_t torn = 0;
  while (!written) {
    const std::vector<trace::Run> runs = ring.read();
    for (std::int64_t age = 0; age < std::ssize(runs); ++age) {
      const std::int64_t n = runs.front().after - age;
      torn += runs[age].after != n ||
              runs[age].entry != Entry::pack(Verb::send, {}, {}, {}, static_cast<int>(n), 3 * n, -n);
    }
  }
  writer.join();
  EXPECT_EQ(torn, 0);
  ASSERT_EQ(ring.read().size(), trace::CallHistory::capacity);
  EXPECT_EQ(ring.read().front().after, total);
}

TEST(Quote, EndsAnErrorWithEachRanksOwnCalls) {
  on_ranks({.size = 2}, [](const Group& world) {
    std::vector<std::int32_t> data = pattern(4, world.rank());
    world.broadcast(data, 1);
    for (int time = 0; time < 50; ++time) world.all_reduce(data, Op::max);
    EXPECT_EQ(caught([&] { world.broadcast(data, 7); }).type, "InvalidArgument");
    if (world.rank() == 0) {
      world.send(data, 1, {.tag = 5});
    } else {
      world.recv(data, any_source, {.tag = 5});
    }
    line_up();
    data.resize(4 + world.rank());
    const Caught first = caught([&] { world.all_reduce(data); });
    EXPECT_EQ(first.type, "Mismatch");
    EXPECT_THAT(first.text,
                EndsWith(std::string(opening) + "calls 2-51: all_reduce int32[4] max\n    " +
                         "call 52: broadcast (refused)\n    " +
                         (world.rank() == 0 ? "send int32[4] to 1, tag 5\n    call 53: all_reduce int32[4] sum"
                                            : "recv int32[4] from any, tag 5\n    call 53: all_reduce int32[5] sum")));
    // What a failed group refuses would only push out what matters.
    EXPECT_EQ(caught([&] { world.send(data, 1 - world.rank()); }).text, first.text);
    EXPECT_EQ(caught([&] { world.barrier(); }).text, first.text);
  });
}

TEST(Quote, IsReadOnOneThreadWhileOthersMakeCalls) {
  on_ranks({.size = 1}, [](const Group& world) {
    std::atomic<int> started = 0;
    const auto repeat = [&](auto call) {
      return std::thread([&started, call] {
        const Caught end = caught([&] {
          for (std::size_t count = 0;; ++count) {
            call(pattern(1 + count % 5, 0));
            if (count == 100) ++started;
          }
        });
        EXPECT_EQ(end.type, "Aborted");
      });
    };
    const auto echo = [&](std::int64_t tag) {
      return [&world, tag](std::vector<std::int32_t> data) {
        world.send(data, 0, {.tag = tag});
        world.recv(data, 0, {.tag = tag});
      };
    };
    std::array threads{repeat([&](std::vector<std::int32_t> data) { world.all_reduce(data); }), repeat(echo(1)),
                       repeat(echo(2))};
    while (started < 3) std::this_thread::yield();
    world.abort("enough");
    EXPECT_THAT(caught([&] { std::rethrow_exception(world.error()); }).text,
                testing::HasSubstr(std::string("enough") + opening));
    for (std::thread& thread : threads) thread.join();
  });
}

}  // namespace
}  // namespace colligo::test
