// The contract of `net::Channel`, for each transport.
#include <gmock/gmock.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <deque>
#include <filesystem>
#include <fstream>
#include <random>
#include <set>
#include <thread>

#include "transport/transport_rig.hpp"
#include "util/deadline.hpp"

namespace colligo::test {
namespace {

using namespace std::chrono_literals;
using net::Channel;
using net::Request;
using Message = std::vector<std::byte>;

Message message(std::size_t length, int seed) {
  Message bytes(length);
  for (std::size_t i = 0; i < length; ++i) bytes[i] = static_cast<std::byte>(i * 7 + (i >> 8) + (i >> 16) + seed);
  return bytes;
}

void send(Channel& channel, int peer, const Message& bytes) {
  Request request;
  channel.send(peer, bytes, request);
  if (const auto result = completes(channel, request); !result) throw std::runtime_error(result.message());
}

Message receive(Channel& channel, int peer, std::size_t room) {
  Message bytes(room);
  Request request;
  channel.recv(peer, bytes, request);
  if (const auto result = completes(channel, request); !result) throw std::runtime_error(result.message());
  bytes.resize(request.bytes);
  return bytes;
}

/// Each end sends to the next, which also opens their links.
void pass_around(Channel& channel, int rank, int size, int seed) {
  const Message own = message(100, seed + rank);
  Request request;
  channel.send((rank + 1) % size, own, request);
  const int previous = (rank + size - 1) % size;
  EXPECT_TRUE(receive(channel, previous, 100) == message(100, seed + previous));
  EXPECT_TRUE(completes(channel, request));
}

struct Posted {
  Message bytes;
  Request request{};
};

/// Memory that kills the process if it is touched after `forbid`.
class Guarded {
 public:
  explicit Guarded(std::size_t size)
      : bytes(static_cast<std::byte*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
              size) {}
  void forbid() const { mprotect(bytes.data(), bytes.size(), PROT_NONE); }

  const std::span<std::byte> bytes;
};

/// Leaves transfers of each size and direction pending with `peer`, calls `meanwhile`, and destroys the channel.
void abandon_transfers(std::unique_ptr<Channel> channel, int peer, const std::function<void(Channel&)>& meanwhile) {
  const Guarded source(Channel::max_message), target(3 * Channel::max_message), page(4096);
  auto* requests = new (page.bytes.data()) std::array<Request, 6>;
  int turn = 0;
  for (const std::size_t length : {Channel::max_message, std::size_t{100'000}, std::size_t{8}}) {
    channel->send(peer, source.bytes.first(length), (*requests)[turn]);
    channel->recv(peer, target.bytes.subspan(turn * Channel::max_message, Channel::max_message), (*requests)[3 + turn]);
    ++turn;
  }
  meanwhile(*channel);
  const Deadline prompt(5s);
  channel.reset();
  EXPECT_FALSE(prompt.passed());
  std::destroy_at(requests);
  for (const Guarded* memory : {&source, &target, &page}) memory->forbid();
  std::this_thread::sleep_for(20ms);
}

/// Waits until the process has stopped, and lets it go on.
void resume(pid_t pid) {
  for (std::string word; word != "T"; std::this_thread::sleep_for(1ms)) {
    std::ifstream("/proc/" + std::to_string(pid) + "/stat") >> word >> word >> word;
  }
  kill(pid, SIGCONT);
}

std::set<std::string> environment() {
  std::set<std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) variables.emplace(*entry);
  return variables;
}

std::vector<void*> handlers() {
  std::vector<void*> all;
  for (int number = 1; number < NSIG; ++number) {
    struct sigaction action {};
    sigaction(number, nullptr, &action);
    all.push_back(reinterpret_cast<void*>(action.sa_handler));
  }
  return all;
}

// First, so that under mpirun it sees MPI start.
TEST(Channel, LeavesTheProcessAsItWas) {
  const auto previous = std::signal(SIGUSR1, [](int) {});
  const auto code_of_mmap = [] { return std::string(reinterpret_cast<const char*>(&mmap), 16); };
  const auto before = std::tuple(handlers(), environment(), code_of_mmap());
  on_ends(2, [&](End& end) {
    pass_around(*end.open(), end.rank, end.size, 0);
    EXPECT_EQ(handlers(), std::get<0>(before));
    if (tested_transport() == Backend::mpi) return;  // The site's MPI adds variables, and caches registrations.
    EXPECT_EQ(environment(), std::get<1>(before));
    EXPECT_EQ(code_of_mmap(), std::get<2>(before));
  });
  std::signal(SIGUSR1, previous);
}

TEST(Channel, OnlyMembersTakePart) {
  on_ends(3, [](End& end) {
    for (const std::vector<int>& members : {std::vector{2, 0}, {1, 2}, {2, 1, 0}, {0, 1}}) {
      const auto place = std::ranges::find(members, end.rank);
      if (place == members.end()) continue;
      pass_around(*end.open(members), static_cast<int>(place - members.begin()), static_cast<int>(members.size()), 3);
    }
  });
}

TEST(Channel, SeededTrafficArrivesInOrder) {
  on_ends(3, [](End& end) {
    constexpr int count = 150;
    const auto length = [](int from, int to, int turn) {
      std::mt19937 random(from * 1'000'000 + to * 1000 + turn);
      return random() % (std::size_t{1} << random() % 21);
    };
    const auto channel = end.open();
    std::mt19937 random(end.rank);
    std::map<int, std::deque<Posted>> sends, recvs;
    for (int left = 2 * count * (end.size - 1); left > 0;) {
      const int peer = static_cast<int>(random() % end.size);
      const bool sending = random() % 2 == 0;
      auto& posted = (sending ? sends : recvs)[peer];
      const int turn = static_cast<int>(posted.size());
      if (peer == end.rank || turn == count) continue;
      --left;
      if (sending) {
        Posted& next = posted.emplace_back(Posted{message(length(end.rank, peer, turn), end.rank + turn)});
        channel->send(peer, next.bytes, next.request);
      } else {
        Posted& next = posted.emplace_back(Posted{Message(length(peer, end.rank, turn) + random() % 3)});
        channel->recv(peer, next.bytes, next.request);
      }
      if (random() % 3 == 0) channel->progress();
    }
    for (auto& [peer, posted] : recvs) {
      for (int turn = 0; turn < std::ssize(posted); ++turn) {
        EXPECT_TRUE(completes(*channel, posted[turn].request));
        posted[turn].bytes.resize(posted[turn].request.bytes);
        EXPECT_TRUE(posted[turn].bytes == message(length(peer, end.rank, turn), peer + turn)) << "message " << turn;
      }
    }
    for (const auto& [peer, posted] : sends) {
      for (const Posted& one : posted) EXPECT_TRUE(completes(*channel, one.request));
    }
  });
}

TEST(Channel, CarriesTheShortestAndTheLongest) {
  on_ends(2, [](End& end) {
    const auto channel = end.open();
    for (const std::size_t length : {std::size_t{0}, Channel::max_message, std::size_t{0}, std::size_t{1}}) {
      if (end.rank == 0) {
        send(*channel, 1, message(length, 5));
      } else {
        EXPECT_TRUE(receive(*channel, 0, length) == message(length, 5)) << length;
      }
    }
  });
}

TEST(Channel, ATooLongMessageBreaksItsRecvAndOverrunsNothing) {
  on_ends(2, [](End& end) {
    for (const std::size_t length : {10, 20'000, 3'000'000}) {
      const Message sent = message(length, 1);
      Message room(length, std::byte{0xaa});
      Request request;
      const auto channel = end.open();
      if (end.rank == 0) {
        channel->send(1, sent, request);
        completes(*channel, request);
      } else {
        channel->recv(0, std::span(room).first(length - 1), request);
        EXPECT_FALSE(completes(*channel, request));
        EXPECT_THAT(request.reason, testing::HasSubstr("too long"));
        EXPECT_EQ(room.back(), std::byte{0xaa});
      }
    }
  });
}

TEST(Channel, ProbeNamesEachSenderUntilItHasARecv) {
  on_ends(3, [](End& end) {
    const auto length = [](int rank) { return rank == 1 ? 3 : 2'000'000; };
    const auto channel = end.open();
    EXPECT_EQ(channel->probe(), -1);
    end.line_up();
    if (end.rank != 0) return send(*channel, 0, message(length(end.rank), end.rank));
    std::set<int> heard;
    while (heard.size() < 2) {
      drive(*channel, [&] { return channel->probe() >= 0; });
      const int peer = channel->probe();
      ASSERT_TRUE(heard.insert(peer).second);
      EXPECT_TRUE(receive(*channel, peer, 2'000'000) == message(length(peer), peer));
    }
    channel->progress();
    EXPECT_EQ(channel->probe(), -1);
  });
}

TEST(Channel, AnIdleOneLetsItsOwnerSleepAndALateMessageWakesIt) {
  on_ends(2, [](End& end) {
    const auto channel = end.open();
    pass_around(*channel, end.rank, end.size, 0);
    if (end.rank == 1) {
      end.hear("asleep");
      return send(*channel, 0, message(9, 2));
    }
    pollfd armed{};
    for (const Deadline deadline(30s);;) {
      ASSERT_FALSE(deadline.passed());
      channel->progress();
      armed = {channel->arm(), POLLIN, 0};
      if (armed.fd != Channel::unsettled && poll(&armed, 1, 50) == 0) break;
    }
    end.tell("asleep");
    std::this_thread::sleep_for(250ms);  // Long enough for a transport's own thread to take the message in.
    EXPECT_TRUE(armed.fd == Channel::silent || poll(&armed, 1, 60'000) == 1);
    EXPECT_TRUE(receive(*channel, 1, 9) == message(9, 2));
  });
}

TEST(Channel, WhatIsDoneArrivesWithoutFurtherCalls) {
  on_ends(2, [](End& end) {
    for (const bool destroyed : {false, true}) {
      auto channel = end.open();
      pass_around(*channel, end.rank, end.size, 0);
      end.line_up();
      const std::string key = destroyed ? "count, destroyed" : "count";
      std::deque<Posted> posted;
      if (end.rank == 0) {
        // Enough to fill the buffers between the two, so that the last that are done may not have left.
        for (int turn = 0; turn < 4000; ++turn) {
          Posted& next = posted.emplace_back(Posted{message(3000, turn)});
          channel->send(1, next.bytes, next.request);
          if (next.request.state != Request::State::done) break;
        }
        if (destroyed) completes(*channel, posted.back().request);
        const auto is_done = [](const Posted& one) { return one.request.state == Request::State::done; };
        end.tell(key, std::to_string(std::ranges::count_if(posted, is_done)));
        if (destroyed) channel.reset();
      } else {
        int turn = 0;
        for (; destroyed && !end.has_heard(key); std::this_thread::sleep_for(1ms)) {
          if (channel->progress(); channel->probe() < 0) continue;
          ASSERT_TRUE(receive(*channel, 0, 3000) == message(3000, turn++));
        }
        for (const int count = std::stoi(end.hear(key)); turn < count; ++turn) {
          ASSERT_TRUE(receive(*channel, 0, 3000) == message(3000, turn));
        }
      }
      end.line_up();
      channel.reset();
    }
  });
}

TEST(Channel, SeveralAreUsedAtOnceAndKeptApart) {
  on_ends(2, [](End& end) {
    const std::array channels{end.open(), end.open(), end.open()};
    std::array<std::jthread, 3> threads;
    for (int index = 0; index < 3; ++index) {
      threads[index] = std::jthread([&, index] {
        for (int turn = 0; turn < 100; ++turn) pass_around(*channels[index], end.rank, end.size, 50 * index + turn);
      });
    }
  });
}

TEST(Channel, ManyComeAndGoLeavingNeitherMessagesNorDescriptors) {
  on_ends(2, [](End& end) {
    const auto descriptors = [] { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); };
    std::ptrdiff_t early = 0;
    for (int turn = 0; turn < 24; ++turn) {
      const Message unread = message(turn % 2 == 0 ? 100 : 1'000'000, -1);
      Request request;
      const auto channel = end.open();
      pass_around(*channel, end.rank, end.size, turn);
      end.line_up();
      channel->send(1 - end.rank, unread, request);
      if (turn == 5) early = descriptors();
    }
    for (const Deadline deadline(40s); descriptors() > early; std::this_thread::sleep_for(10ms)) {
      ASSERT_FALSE(deadline.passed());
    }
  });
}

TEST(Channel, DestroyedAmidTransfersItTouchesNothing) {
  on_ends(2, [](End& end) {
    for (const int steps : {0, 1, 3, 10, 30}) {
      auto channel = end.open();
      if (steps > 0) pass_around(*channel, end.rank, end.size, 0);
      end.line_up();
      abandon_transfers(std::move(channel), 1 - end.rank, [&](Channel& same) {
        for (int step = 0; step < steps * (1 + end.rank); ++step, std::this_thread::sleep_for(100us)) same.progress();
      });
    }
    pass_around(*end.open(), end.rank, end.size, 1);
  });
}

class Fault : public testing::TestWithParam<int> {};

TEST_P(Fault, HarmsNeitherDestructionNorOtherPeers) {
  const int signal = GetParam();
  const auto body = [&](End& end) {
    auto channel = end.open();
    pass_around(*channel, end.rank, end.size, 0);
    end.line_up();
    if (end.rank == 2) {
      const Message large = message(Channel::max_message, 0);
      std::array<Request, 2> requests;
      for (Request& request : requests) channel->send(0, large, request);
      end.tell("pid", std::to_string(getpid()));
      raise(signal);
      return channel.reset();
    }
    if (end.rank == 1) {
      EXPECT_TRUE(receive(*channel, 0, 8) == message(8, 1));
      return send(*channel, 0, message(8, 2));
    }
    const pid_t pid = std::stoi(end.hear("pid"));
    abandon_transfers(std::move(channel), 2, [&](Channel& same) {
      for (int step = 0; step < 100; ++step, std::this_thread::sleep_for(1ms)) same.progress();
      send(same, 1, message(8, 1));
      drive(same, [&] { return same.probe() == 1; });
      EXPECT_TRUE(receive(same, 1, 8) == message(8, 2));
    });
    if (signal == SIGSTOP) resume(pid);
  };
  on_ends(3, body, signal == SIGKILL ? 2 : -1);
}

/// The signals that one end can take alone. After a kill, mpirun would end the others too.
std::vector<int> fault_signals() {
  if (tested_transport() == Backend::mpi) return {SIGSTOP};
  return {SIGKILL, SIGSTOP};
}

INSTANTIATE_TEST_SUITE_P(Channel, Fault, testing::ValuesIn(fault_signals()));

TEST(Channel, SurvivesAForkedChildsExit) {
  on_ends(2, [](End& end) {
    const auto channel = end.open();
    pass_around(*channel, end.rank, end.size, 0);
    std::fflush(nullptr);
    const pid_t child = fork();
    if (child == 0) std::exit(0);
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    pass_around(*channel, end.rank, end.size, 1);
    pass_around(*end.open(), end.rank, end.size, 2);
  });
}

}  // namespace
}  // namespace colligo::test
