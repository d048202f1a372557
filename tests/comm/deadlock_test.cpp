// Waits that cannot end are errors long before their timeouts, and waits that can end are left alone.
#include <gmock/gmock.h>

#include <condition_variable>
#include <csignal>
#include <future>
#include <thread>

#include "support/ranks.hpp"
#include "util/settings.hpp"

namespace colligo::test {
namespace {

using testing::HasSubstr;

/// Longer than it takes to find a deadlock.
constexpr Duration a_while = 4s;

using Wait = std::function<void(const Group& world, const Group& other)>;

struct Cycle {
  std::string name;
  int size;
  Wait wait;
  std::vector<int> culprits;
  std::string part = "in a cycle";
};

void PrintTo(const Cycle& cycle, std::ostream* out) { *out << cycle.name; }

int next_of(const Group& group) { return (group.rank() + 1) % group.size(); }

const std::vector<Cycle> cycles{
    {"Receives", 3, [](auto& world, auto&) { world.recv(Buffer(), next_of(world)); }, {0, 1, 2}},
    {"LongSends",
     2,
     [](auto& world, auto&) {
       const auto data = pattern(1 << 20, 0);
       world.send(data, next_of(world));
     },
     {0, 1}},
    {"CollectivesOfTwoGroups",
     2,
     [](auto& world, auto& other) { (world.rank() == 0 ? world : other).barrier(); },
     {0, 1}},
    {"QueuedCollectives",
     2,
     [](auto& world, auto& other) {
       const Group& own = world.rank() == 0 ? world : other;
       wait_any(std::array{own.barrier_async(), own.barrier_async()});
       own.barrier();
     },
     {0, 1}},
    {"ACollectiveAndAProbeWithABystander",
     3,
     [](auto& world, auto& other) { world.rank() == 1 ? void(other.probe(0)) : world.barrier(); },
     {0, 1}},
    {"CreatingAGroup",
     2,
     [](auto& world, auto& other) {
       world.rank() == 0 ? void(world.subgroup({1, 0})) : other.barrier();
     },
     {0, 1}},
    {"AnySource", 11, [](auto& world, auto&) { world.recv(Buffer()); }, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10}},
    {"Itself", 1, [](auto& world, auto&) { world.recv(Buffer(), 0); }, {0}, "for itself"},
    {"WaitAnyOverTwoGroups",
     2,
     [](auto& world, auto& other) {
       const std::array works{world.recv_async(Buffer(), next_of(world)), other.recv_async(Buffer())};
       const std::size_t first = wait_any(works);
       caught([&] { works[1 - first].wait(); });
       works[first].wait();
     },
     {0, 1}},
    {"ThroughCallbacks",
     2,
     [](auto& world, auto& other) { world.barrier_async().then([&] { other.recv(Buffer(), next_of(world)); }).wait(); },
     {0, 1}},
    {"AFutureThatACallbackSets",
     2,
     [](auto& world, auto&) {
       std::promise<void> promise;
       const Work recv = world.recv_async(Buffer(), next_of(world));
       const Work callback = recv.then([&](const Work&) { promise.set_value(); });
       promise.get_future().get();
       callback.wait();
       recv.wait();
     },
     {0, 1}},
    {"AnotherTag",
     2,
     [](auto& world, auto&) {
       if (world.rank() == 1) world.send(ConstBuffer(), 0, {.tag = 42});
       world.recv(Buffer(), next_of(world), {.tag = 7});
     },
     {0, 1},
     "a message from 1 with tag 42 is waiting"},
    {"BesideAnIdlePool",
     2,
     [](auto& world, auto&) {
       std::mutex mutex;
       std::condition_variable_any wanted;
       const std::jthread worker([&](const std::stop_token& stop) {
         std::unique_lock lock(mutex);
         wanted.wait(lock, stop, [] { return false; });
       });
       world.recv(Buffer(), next_of(world));
     },
     {0, 1}},
};

class Deadlock : public testing::TestWithParam<Cycle> {};

TEST_P(Deadlock, IsATimeoutOnEveryRankWithoutWaitingForIt) {
  const Cycle& cycle = GetParam();
  on_ranks({.size = cycle.size}, [&](const Group& world) {
    const Group other = world.subgroup(world.members());
    const Caught got = caught([&] { cycle.wait(world, other); });
    EXPECT_EQ(got.type, "Timeout");
    EXPECT_THAT(got.text, testing::AllOf(HasSubstr("deadlock of"), HasSubstr(cycle.part)));
    EXPECT_EQ(got.culprits, cycle.culprits) << got.text;
    line_up();
  });
}

INSTANTIATE_TEST_SUITE_P(Cycles, Deadlock, testing::ValuesIn(cycles), testing::PrintToStringParamName());

TEST(Deadlocks, OnlyTheGroupsOnTheCycleFail) {
  on_ranks({.size = 3}, [](const Group& world) {
    const Work standing = world.recv_async(Buffer(), 2);
    if (world.rank() < 2) {
      const Group pair = world.subgroup({0, 1});
      EXPECT_TRUE(throws([&] { pair.recv(Buffer(), next_of(pair)); }, "Timeout", {0, 1}, "deadlock of"));
    }
    world.barrier();
    for (int rank = 0; world.rank() == 2 && rank < 3; ++rank) world.send(ConstBuffer(), rank);
    standing.wait();
  });
}

TEST(Deadlocks, OneIsFoundWhileAnotherMemberIsMerelyLate) {
  on_ranks({.size = 3}, [](const Group& world) {
    if (world.rank() < 2) {
      const auto wait = [&] { world.rank() == 0 ? world.barrier() : void(world.recv(Buffer(), 0)); };
      EXPECT_TRUE(throws(wait, "Timeout", {0, 1}, "deadlock of"));
    }
    line_up();
  });
}

TEST(Deadlocks, CallbacksThatWaitForEachOtherFailWithoutTheGroup) {
  on_ranks({.size = 2}, [](const Group& world) {
    if (world.rank() == 0) {
      Work second;
      const Work first = world.recv_async(Buffer(), 0).then([&] { second.wait(); });
      second = world.recv_async(Buffer(), 0).then([] {});
      for (int message = 0; message < 2; ++message) world.send(ConstBuffer(), 0);
      EXPECT_TRUE(throws([&] { first.wait(); }, "Timeout", {0}, "callbacks wait for each other"));
      second.wait();
    }
    world.barrier();
  });
}

TEST(Deadlocks, ARecvFromAnySourceBlamesALostSenderOnceTheOthersAllWait) {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    const auto adjust = [](Options&) { setenv(settings::host_timeout, "3", 1); };
    on_ranks({.size = 3, .victims = {2}, .adjust = adjust}, [&](const Group& world) {
      line_up();
      if (world.rank() == 2) raise(signal);
      const Deadline timeout(50s);
      EXPECT_TRUE(throws([&] { world.recv(Buffer(), world.rank() == 0 ? any_source : 0); },
                         signal == SIGKILL ? "PeerLost" : "Unresponsive", {2}, "any source"));
      EXPECT_FALSE(timeout.passed());
    });
  }
}

TEST(Deadlocks, OneThatAnotherThreadCanBreakIsOnlyDescribed) {
  on_ranks({.size = 2}, [](const Group& world) {
    testing::internal::CaptureStderr();
    std::jthread other;
    if (world.rank() == 1) {
      other = std::jthread([&] {
        std::this_thread::sleep_for(10s);
        world.send(ConstBuffer(), 0);
      });
    }
    EXPECT_EQ(caught([&] { world.recv(Buffer(), next_of(world)); }).text, "");
    if (world.rank() == 0) world.send(ConstBuffer(), 1);
    EXPECT_THAT(testing::internal::GetCapturedStderr(),
                testing::AllOf(HasSubstr("warning: possible deadlock of ranks 0-1"), HasSubstr("recv on 1 from 0")));
  });
}

TEST(Deadlocks, ThoseOfCallbacksOrThroughAShrinkAreDescribedWhileTheProgramRuns) {
  on_ranks({.size = 3}, [](const Group& job) {
    const Group own = job.split(job.rank() / 2).value();
    const Group other = own.subgroup(job.rank() < 2 ? std::vector{0, 1} : std::vector{0});
    testing::internal::CaptureStderr();
    if (job.rank() == 0) own.shrink();
    if (job.rank() == 1) {
      const Work recv = other.recv_async(Buffer(), 0);
      EXPECT_FALSE(recv.wait(10s));
      own.shrink();
      other.abort();
      caught([&] { recv.wait(); });
    }
    if (job.rank() == 2) {
      Work itself = own.recv_async(Buffer(), 0).then([&] { itself.wait(10s); });
      own.send(ConstBuffer(), 0);
      std::this_thread::sleep_for(10s);
      itself.wait();
    }
    const std::array parts{"", "shrink, for rank 1", "callbacks wait for each other"};
    EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr(parts.at(job.rank())));
    line_up();
  });
}

/// What rank 1 does while rank 0 waits for its message in `world`. It sends that afterwards, unless it has already.
using Escape = std::pair<std::string, std::function<void(const Group& world, const Group& other)>>;

const std::vector<Escape> escapes{
    {"a timed wait", [](auto&, auto& other) { EXPECT_FALSE(other.recv_async(Buffer(), 0).wait(a_while)); }},
    {"a shorter timeout",
     [](auto&, auto& other) {
       EXPECT_THAT(caught([&] { other.recv(Buffer(), 0, {.timeout = a_while}); }).text,
                   HasSubstr("timed out after 4 s"));
     }},
    {"calls that are only posted",
     [](auto&, auto& other) {
       other.recv_async(Buffer(), 0).then([](const Work&) {});
       other.barrier_async().then([](const Work&) {});
       std::this_thread::sleep_for(a_while);
     }},
    {"a callback that computes",
     [](auto& world, auto& other) {
       const Work callback = other.recv_async(Buffer(), 1).then([&] {
         std::this_thread::sleep_for(a_while);
         world.send(ConstBuffer(), 0);
       });
       other.send(ConstBuffer(), 1);
       world.recv(Buffer(), 0);
       callback.wait();
     }},
    {"a thread that a callback started",
     [](auto& world, auto& other) {
       std::jthread thread;
       const Work callback = other.recv_async(Buffer(), 1).then([&] {
         thread = std::jthread([&] {
           std::this_thread::sleep_for(a_while);
           world.send(ConstBuffer(), 0);
         });
       });
       other.send(ConstBuffer(), 1);
       callback.wait();
       world.recv(Buffer(), 0);
     }},
    {"a callback on a message from a rank that runs",
     [](auto& world, auto& other) {
       const Work callback = other.recv_async(Buffer(), 2).then([&] { world.send(ConstBuffer(), 0); });
       world.recv(Buffer(), 0);
       callback.wait();
     }},
    {"any source, of which one runs", [](auto&, auto& other) { other.recv(Buffer()); }},
    {"wait_any, of which one can end",
     [](auto&, auto& other) {
       const std::array works{other.recv_async(Buffer(), 0), other.recv_async(Buffer(), 2)};
       EXPECT_EQ(wait_any(works), 1);
     }},
};

// Three ranks for each way out, side by side. The third sleeps, and then sends rank 1 a message.
TEST(Deadlocks, ACycleThatCanEndIsLeftAlone) {
  on_ranks({.size = 3 * static_cast<int>(escapes.size())}, [](const Group& job) {
    const auto& [name, escape] = escapes[job.rank() / 3];
    SCOPED_TRACE(name);
    const Group world = job.split(job.rank() / 3).value();
    const Group other = world.subgroup({0, 1, 2});
    if (world.rank() == 0) {
      world.recv(Buffer(), 1);
      world.send(ConstBuffer(), 1);
    } else if (world.rank() == 1) {
      escape(world, other);
      world.send(ConstBuffer(), 0);
    } else {
      std::this_thread::sleep_for(a_while);
      caught([&] { other.send(ConstBuffer(), 1); });
    }
    line_up();
    EXPECT_FALSE(world.error());
    other.abort();
  });
}

constexpr Duration short_timeout = 1s;

/// The ranks' group gets `short_timeout`, but need not form within it.
void with_short_timeout(const std::function<void(const Group&)>& body) {
  on_ranks({.size = 2}, [&](const Group& job) {
    line_up();
    body(job.new_group({0, 1}, {.timeout = short_timeout}));
    line_up();
  });
}

TEST(MessageTimeouts, TheGroupsDoesNotRunWhileNobodyWaits) {
  with_short_timeout([](const Group& world) {
    const int peer = next_of(world);
    const std::vector<std::int32_t> own = pattern(1 << 20, world.rank());
    std::vector<std::int32_t> got(own.size());
    const Work plain = world.recv_async(Buffer(), peer, {.tag = 1});
    const Work with_callback = world.recv_async(Buffer(), any_source, {.tag = 2}).then([] {});
    const Work polled = world.recv_async(Buffer(), peer, {.tag = 3});
    const Work among_others = world.recv_async(Buffer(), peer, {.tag = 4});
    const Work send = world.send_async(own, peer, {.tag = 5});
    for (int step = 0; step < 8; ++step) {
      EXPECT_FALSE(plain.test());
      EXPECT_FALSE(polled.wait(short_timeout / 5));
      const Work tick = world.recv_async(Buffer(), world.rank());
      const std::jthread timer([&] {
        std::this_thread::sleep_for(short_timeout / 4);
        world.send(ConstBuffer(), world.rank());
      });
      EXPECT_EQ(wait_any(std::array{among_others, tick}), 1);
    }
    line_up();
    for (int tag = 1; tag <= 4; ++tag) world.send(ConstBuffer(), peer, {.tag = tag});
    world.recv(got, peer, {.tag = 5});
    wait_all(std::array{plain, with_callback, polled, among_others, send});
    EXPECT_EQ(got, pattern(own.size(), peer));
  });
}

TEST(MessageTimeouts, TheGroupsRunsInEveryKindOfWait) {
  const std::vector<std::function<void(const Group&, const Work&)>> waits{
      [](auto&, auto& work) { work.wait(); },
      [](auto&, auto& work) { work.then([] {}).then([] {}).wait(); },
      [](auto&, auto& work) { wait_any(std::array{work}); },
      [](auto&, auto& work) {
        while (!work.wait(10ms)) continue;
      },
      [](auto& world, auto&) { world.shutdown(); },
  };
  for (const auto& wait : waits) {
    with_short_timeout([&](const Group& world) {
      if (world.rank() == 1) return line_up();
      const std::vector<std::int32_t> data = pattern(1 << 20, 0);
      const Work send = world.send_async(data, 1);
      caught([&] { wait(world, send); });
      EXPECT_TRUE(throws([&] { send.wait(); }, "Timeout", {1}, "timed out after 1 s"));
      line_up();
    });
  }
}

TEST(MessageTimeouts, OneThatIsGivenRunsFromThePosting) {
  on_ranks({.size = 2}, [](const Group& world) {
    if (world.rank() == 1) world.send(ConstBuffer(), 0, {.tag = 42});
    if (world.rank() == 0) {
      const Work recv = world.recv_async(Buffer(), 1, {.timeout = 300ms});
      while (!recv.test()) std::this_thread::sleep_for(1ms);
      EXPECT_TRUE(throws([&] { recv.wait(); }, "Timeout", {1}, "a message from 1 with tag 42 is waiting"));
    }
    line_up();
  });
}

TEST(MessageTimeouts, PollingForADeadRankEndsOnceItsMessagesAreTaken) {
  for (const int source : {1, any_source}) {
    on_ranks({.size = 2, .victims = {1}}, [&](const Group& world) {
      if (world.rank() == 1) {
        world.send(ConstBuffer(), 0);
        raise(SIGKILL);
      }
      await_ends({1});
      while (!world.try_probe(source)) continue;
      world.recv(Buffer(), source);
      EXPECT_FALSE(world.try_probe(source));
      const auto poll = [&] {
        for (const Deadline end(30s); !end.passed() && !world.try_probe(source);) std::this_thread::sleep_for(1ms);
      };
      EXPECT_TRUE(throws(poll, "PeerLost", {1}, "has died"));
    });
  }
}

}  // namespace
}  // namespace colligo::test
