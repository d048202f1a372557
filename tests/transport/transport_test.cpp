// The contract of `transport::Transport`, for each transport.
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
using transport::Request;
using transport::Transport;
using Message = std::vector<std::byte>;

Message message(std::size_t length, int seed) {
  Message bytes(length);
  for (std::size_t i = 0; i < length; ++i) bytes[i] = static_cast<std::byte>(i * 7 + (i >> 8) + (i >> 16) + seed);
  return bytes;
}

void send(Transport& transport, int peer, const Message& bytes) {
  Request request;
  transport.send(peer, bytes, request);
  if (const auto result = completes(transport, request); !result) throw std::runtime_error(result.message());
}

Message receive(Transport& transport, int peer, std::size_t room) {
  Message bytes(room);
  Request request;
  transport.recv(peer, bytes, request);
  if (const auto result = completes(transport, request); !result) throw std::runtime_error(result.message());
  bytes.resize(request.bytes);
  return bytes;
}

/// Each end sends to the next, which also opens their links.
void pass_around(Transport& transport, int rank, int size, int seed) {
  const Message own = message(100, seed + rank);
  Request request;
  transport.send((rank + 1) % size, own, request);
  const int previous = (rank + size - 1) % size;
  EXPECT_TRUE(receive(transport, previous, 100) == message(100, seed + previous));
  EXPECT_TRUE(completes(transport, request));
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

/// Leaves transfers of each size and direction pending with `peer`, calls `meanwhile`, and destroys the transport.
void abandon_transfers(std::unique_ptr<Transport> transport, int peer,
                       const std::function<void(Transport&)>& meanwhile) {
  const Guarded source(Transport::max_message), target(3 * Transport::max_message), page(4096);
  auto* requests = new (page.bytes.data()) std::array<Request, 6>;
  int turn = 0;
  for (const std::size_t length : {Transport::max_message, std::size_t{100'000}, std::size_t{8}}) {
    transport->send(peer, source.bytes.first(length), (*requests)[turn]);
    transport->recv(peer, target.bytes.subspan(turn * Transport::max_message, Transport::max_message),
                    (*requests)[3 + turn]);
    ++turn;
  }
  meanwhile(*transport);
  const Deadline prompt(5s);
  transport.reset();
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
TEST(Transport, LeavesTheProcessAsItWas) {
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

TEST(Transport, OnlyMembersTakePart) {
  on_ends(3, [](End& end) {
    for (const std::vector<int>& members : {std::vector{2, 0}, {1, 2}, {2, 1, 0}, {0, 1}}) {
      const auto place = std::ranges::find(members, end.rank);
      if (place == members.end()) continue;
      pass_around(*end.open(members), static_cast<int>(place - members.begin()), static_cast<int>(members.size()), 3);
    }
  });
}

TEST(Transport, AFirstMessageArrivesThoughItsSenderClosesAtOnce) {
  on_ends(2, [](End& end) {
    // TCP connects on the first send, so its close can race with the accept. The other transports are slow to open.
    const int rounds = tested_transport() == Backend::tcp ? 300 : 2;
    for (int round = 0; round < rounds; ++round) pass_around(*end.open(), end.rank, end.size, round);
  });
}

TEST(Transport, SeededTrafficArrivesInOrder) {
  on_ends(3, [](End& end) {
    constexpr int count = 150;
    const auto length = [](int from, int to, int turn) {
      std::mt19937 random(from * 1'000'000 + to * 1000 + turn);
      return random() % (std::size_t{1} << random() % 21);
    };
    const auto transport = end.open();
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
        transport->send(peer, next.bytes, next.request);
      } else {
        Posted& next = posted.emplace_back(Posted{Message(length(peer, end.rank, turn) + random() % 3)});
        transport->recv(peer, next.bytes, next.request);
      }
      if (random() % 3 == 0) transport->progress();
    }
    for (auto& [peer, posted] : recvs) {
      for (int turn = 0; turn < std::ssize(posted); ++turn) {
        EXPECT_TRUE(completes(*transport, posted[turn].request));
        posted[turn].bytes.resize(posted[turn].request.bytes);
        EXPECT_TRUE(posted[turn].bytes == message(length(peer, end.rank, turn), peer + turn)) << "message " << turn;
      }
    }
    for (const auto& [peer, posted] : sends) {
      for (const Posted& one : posted) EXPECT_TRUE(completes(*transport, one.request));
    }
  });
}

TEST(Transport, CarriesTheShortestAndTheLongest) {
  on_ends(2, [](End& end) {
    const auto transport = end.open();
    for (const std::size_t length : {std::size_t{0}, Transport::max_message, std::size_t{0}, std::size_t{1}}) {
      if (end.rank == 0) {
        send(*transport, 1, message(length, 5));
      } else {
        EXPECT_TRUE(receive(*transport, 0, length) == message(length, 5)) << length;
      }
    }
  });
}

TEST(Transport, ATooLongMessageBreaksItsRecvAndOverrunsNothing) {
  on_ends(2, [](End& end) {
    for (const std::size_t length : {10, 20'000, 3'000'000}) {
      const Message sent = message(length, 1);
      Message room(length, std::byte{0xaa});
      Request request;
      const auto transport = end.open();
      if (end.rank == 0) {
        transport->send(1, sent, request);
        completes(*transport, request);
      } else {
        transport->recv(0, std::span(room).first(length - 1), request);
        EXPECT_FALSE(completes(*transport, request));
        EXPECT_THAT(request.reason, testing::HasSubstr("too long"));
        EXPECT_EQ(room.back(), std::byte{0xaa});
      }
    }
  });
}

TEST(Transport, ProbeNamesEachSenderUntilItHasARecv) {
  on_ends(3, [](End& end) {
    const auto length = [](int rank) { return rank == 1 ? 3 : 2'000'000; };
    const auto transport = end.open();
    EXPECT_EQ(transport->probe(), -1);
    end.line_up();
    if (end.rank != 0) return send(*transport, 0, message(length(end.rank), end.rank));
    std::set<int> heard;
    while (heard.size() < 2) {
      drive(*transport, [&] { return transport->probe() >= 0; });
      const int peer = transport->probe();
      ASSERT_TRUE(heard.insert(peer).second);
      EXPECT_TRUE(receive(*transport, peer, 2'000'000) == message(length(peer), peer));
    }
    transport->progress();
    EXPECT_EQ(transport->probe(), -1);
  });
}

TEST(Transport, AnIdleOneLetsItsOwnerSleepAndALateMessageWakesIt) {
  on_ends(2, [](End& end) {
    const auto transport = end.open();
    pass_around(*transport, end.rank, end.size, 0);
    if (end.rank == 1) {
      end.hear("asleep");
      return send(*transport, 0, message(9, 2));
    }
    pollfd armed{};
    for (const Deadline deadline(30s);;) {
      ASSERT_FALSE(deadline.passed());
      transport->progress();
      armed = {transport->arm(), POLLIN, 0};
      if (armed.fd != Transport::unsettled && poll(&armed, 1, 50) == 0) break;
    }
    end.tell("asleep");
    std::this_thread::sleep_for(250ms);  // Long enough for a transport's own thread to take the message in.
    EXPECT_TRUE(armed.fd == Transport::silent || poll(&armed, 1, 60'000) == 1);
    EXPECT_TRUE(receive(*transport, 1, 9) == message(9, 2));
  });
}

TEST(Transport, WhatIsDoneArrivesWithoutFurtherCalls) {
  on_ends(2, [](End& end) {
    for (const bool destroyed : {false, true}) {
      auto transport = end.open();
      pass_around(*transport, end.rank, end.size, 0);
      end.line_up();
      const std::string key = destroyed ? "count, destroyed" : "count";
      std::deque<Posted> posted;
      if (end.rank == 0) {
        // Enough to fill the buffers between the two, so that the last that are done may not have left.
        for (int turn = 0; turn < 4000; ++turn) {
          Posted& next = posted.emplace_back(Posted{message(3000, turn)});
          transport->send(1, next.bytes, next.request);
          if (next.request.state != Request::State::done) break;
        }
        if (destroyed) completes(*transport, posted.back().request);
        const auto is_done = [](const Posted& one) { return one.request.state == Request::State::done; };
        end.tell(key, std::to_string(std::ranges::count_if(posted, is_done)));
        if (destroyed) transport.reset();
      } else {
        int turn = 0;
        for (; destroyed && !end.has_heard(key); std::this_thread::sleep_for(1ms)) {
          if (transport->progress(); transport->probe() < 0) continue;
          ASSERT_TRUE(receive(*transport, 0, 3000) == message(3000, turn++));
        }
        for (const int count = std::stoi(end.hear(key)); turn < count; ++turn) {
          ASSERT_TRUE(receive(*transport, 0, 3000) == message(3000, turn));
        }
      }
      end.line_up();
      transport.reset();
    }
  });
}

TEST(Transport, SeveralAreUsedAtOnceAndKeptApart) {
  on_ends(2, [](End& end) {
    const std::array transports{end.open(), end.open(), end.open()};
    std::array<std::jthread, 3> threads;
    for (int index = 0; index < 3; ++index) {
      threads[index] = std::jthread([&, index] {
        for (int turn = 0; turn < 100; ++turn) pass_around(*transports[index], end.rank, end.size, 50 * index + turn);
      });
    }
  });
}

TEST(Transport, ManyComeAndGoLeavingNeitherMessagesNorDescriptors) {
  on_ends(2, [](End& end) {
    const auto descriptors = [] { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); };
    std::ptrdiff_t early = 0;
    for (int turn = 0; turn < 24; ++turn) {
      const Message unread = message(turn % 2 == 0 ? 100 : 1'000'000, -1);
      Request request;
      const auto transport = end.open();
      pass_around(*transport, end.rank, end.size, turn);
      end.line_up();
      transport->send(1 - end.rank, unread, request);
      if (turn == 5) early = descriptors();
    }
    for (const Deadline deadline(40s); descriptors() > early; std::this_thread::sleep_for(10ms)) {
      ASSERT_FALSE(deadline.passed());
    }
  });
}

TEST(Transport, DestroyedAmidTransfersItTouchesNothing) {
  on_ends(2, [](End& end) {
    for (const int steps : {0, 1, 3, 10, 30}) {
      auto transport = end.open();
      if (steps > 0) pass_around(*transport, end.rank, end.size, 0);
      end.line_up();
      abandon_transfers(std::move(transport), 1 - end.rank, [&](Transport& same) {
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
    auto transport = end.open();
    pass_around(*transport, end.rank, end.size, 0);
    end.line_up();
    if (end.rank == 2) {
      const Message large = message(Transport::max_message, 0);
      std::array<Request, 2> requests;
      for (Request& request : requests) transport->send(0, large, request);
      end.tell("pid", std::to_string(getpid()));
      raise(signal);
      return transport.reset();
    }
    if (end.rank == 1) {
      EXPECT_TRUE(receive(*transport, 0, 8) == message(8, 1));
      return send(*transport, 0, message(8, 2));
    }
    const pid_t pid = std::stoi(end.hear("pid"));
    abandon_transfers(std::move(transport), 2, [&](Transport& same) {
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

INSTANTIATE_TEST_SUITE_P(Transport, Fault, testing::ValuesIn(fault_signals()));

TEST(Transport, SurvivesAForkedChildsExit) {
  on_ends(2, [](End& end) {
    const auto transport = end.open();
    pass_around(*transport, end.rank, end.size, 0);
    std::fflush(nullptr);
    const pid_t child = fork();
    if (child == 0) std::exit(0);
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    pass_around(*transport, end.rank, end.size, 1);
    pass_around(*end.open(), end.rank, end.size, 2);
  });
}

}  // namespace
}  // namespace colligo::test
