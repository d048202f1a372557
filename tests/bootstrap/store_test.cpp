#include <fcntl.h>
#include <poll.h>

#include <colligo/batch_store.hpp>
#include <filesystem>
#include <fstream>
#include <future>
#include <limits>
#include <random>
#include <set>

#include "bootstrap/server.hpp"
#include "bootstrap/socket_store.hpp"
#include "bootstrap/support.hpp"
#include "bootstrap/wire.hpp"
#include "util/serialize.hpp"

namespace colligo::bootstrap {
namespace {

namespace fs = std::filesystem;

struct TemporaryFile {
  std::string path = testing::TempDir() + "colligo-test-" + random_token();
  ~TemporaryFile() { unlink(path.c_str()); }

  void write(const std::string& bytes) const { std::ofstream(path, std::ios::binary) << bytes; }
  std::string read() const { return (std::ostringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str(); }
};

int port_of(const Store& store) { return std::stoi(store.address().substr(store.address().rfind(':') + 1)); }

/// `one` and `other` are two ways into the same data.
class EveryStore : public testing::TestWithParam<std::string> {
 protected:
  EveryStore() {
    if (GetParam() == "file") {
      one = file_store(file_.path);
      other = file_store(file_.path);
    } else if (GetParam() == "private") {
      one = other = private_store();
    } else {
      other = tcp_store({.serve = true, .token = "secret"});
      one = tcp_store({.port = port_of(*other), .token = "secret"});
    }
  }

  std::shared_ptr<Store> one;
  std::shared_ptr<Store> other;

 private:
  TemporaryFile file_;
};

INSTANTIATE_TEST_SUITE_P(, EveryStore, testing::Values("tcp", "file", "private"),
                         [](const auto& kind) { return kind.param; });

TEST_P(EveryStore, BehavesLikeAMap) {
  std::mt19937 random(1);
  std::map<std::string, std::string> reference;
  for (int step = 0; step < 1000; ++step) {
    Store& store = random() % 2 ? *one : *other;
    const std::string key(random() % 20, static_cast<char>(random() % 3));
    if (random() % 3 == 0) {
      std::string value(random() % 2 ? random() % 4 : random() % 70'000, '\0');
      std::ranges::generate(value, [&] { return static_cast<char>(random()); });
      store.set(key, reference[key] = value, ample);
    } else if (reference.contains(key)) {
      ASSERT_TRUE(store.wait(key, ample));
      ASSERT_EQ(store.get(key, ample), reference[key]);
    } else {
      ASSERT_FALSE(store.wait(key, 0s));
    }
  }
}

TEST_P(EveryStore, CountsInDecimal) {
  EXPECT_EQ(one->add("n", 5, ample), 5);
  EXPECT_EQ(other->add("n", -7, ample), -2);
  EXPECT_EQ(one->get("n", ample), "-2");
  one->set("n", "41", ample);
  EXPECT_EQ(other->add("n", 1, Duration::max()), 42);
  expect_error<InvalidArgument>("overflows", [&] { one->add("n", std::numeric_limits<std::int64_t>::max(), ample); });
  one->set("word", "12 monkeys", ample);
  expect_error<InvalidArgument>("not an integer", [&] { one->add("word", 1, ample); });
  EXPECT_EQ(other->get("n", ample) + other->get("word", ample), "4212 monkeys");
}

TEST_P(EveryStore, AddsAtomically) {
  std::vector<std::future<std::vector<std::int64_t>>> threads(6);
  for (std::size_t i = 0; i < threads.size(); ++i) {
    threads[i] = std::async(std::launch::async, [store = i % 2 ? one : other] {
      std::vector<std::int64_t> tickets(100);
      for (auto& ticket : tickets) ticket = store->add("n", 1, ample);
      return tickets;
    });
  }
  std::set<std::int64_t> all;
  for (auto& thread : threads) std::ranges::copy(thread.get(), std::inserter(all, all.end()));
  EXPECT_EQ(all.size(), 600U);
  EXPECT_EQ(*all.rbegin(), 600);
}

TEST_P(EveryStore, AThreadThatWaitsBlocksNoOther) {
  auto last = std::async(std::launch::async, [&] { return one->get("b", Duration::max()); });
  auto first = std::async(std::launch::async, [&] { one->set("b", one->get("a", ample) + "!", ample); });
  EXPECT_FALSE(one->wait("b", 20ms));
  one->set("a", "hello", ample);
  EXPECT_EQ(last.get(), "hello!");
}

TEST_P(EveryStore, LivesOnAfterATimeout) {
  expect_error<Timeout>("\"absent\"", [&] { one->get("absent", 5ms); });
  EXPECT_FALSE(one->wait("absent", -1s));
  other->set("absent", "here", ample);
  EXPECT_EQ(one->get("absent", ample), "here");
}

TEST_P(EveryStore, KeepsItsLimits) {
  const std::string key(max_key_bytes, 'k');
  const std::string value(max_value_bytes, 'v');
  expect_error<InvalidArgument>("4096 bytes", [&] { one->wait(key + "k", ample); });
  expect_error<InvalidArgument>("16777216 bytes", [&] { one->set(key, value + "v", ample); });
  one->set(key, value, ample);
  EXPECT_TRUE(other->get(key, ample) == value);
}

TEST_P(EveryStore, ReadsManyKeysAtOnce) {
  std::vector<std::string> keys;
  StoreValues expected;
  for (int i = 0; i < 5000; ++i) {  // The keys fill more than one message, and so do the values.
    keys.push_back(std::to_string(i) + std::string(4000, 'k'));
    expected.emplace_back();
    if (i % 100 != 1) continue;
    expected.back() = std::string(i == 101 ? max_value_bytes : i - 1, static_cast<char>(i));
    other->set(keys.back(), *expected.back(), ample);
  }
  EXPECT_TRUE(get_all(*one, keys, 0s) == expected);
  EXPECT_TRUE(get_all(*one, {}, ample).empty());

  other->set("b", "2", ample);
  EXPECT_EQ(get_all(*one, {"a", "b"}, 5ms), (StoreValues{std::nullopt, "2"}));
  auto all = std::async(std::launch::async, [&] { return get_all(*one, {"a", "b", "c"}, ample); });
  other->set("c", "3", ample);
  other->set("a", "1", ample);
  EXPECT_EQ(all.get(), (StoreValues{"1", "2", "3"}));
}

TEST(StoreServer, AnswersOthersWhileALongValueGoesToManyWaiters) {
  std::array<int, 2> ends{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
  control::FramedSocket client(control::Socket(Descriptor(ends[0])), wire::max_message_bytes);
  constexpr std::uint32_t waiters = 300;
  const std::string value(10'000, 'v');
  for (std::uint32_t id = 0; id < waiters; ++id)
    client.send(pack(wire::Message{id, wire::Verb::get, ample.count(), "key"}));
  client.send(pack(wire::Message{waiters, wire::Verb::set, 0, "key", value}));
  const Server server({{}, control::Socket(Descriptor(ends[1])), {}});

  std::vector<std::uint32_t> order;
  while (order.size() <= waiters) {
    ASSERT_TRUE(control::await(client.socket(), client.interest().events, Deadline(ample)));
    client.flush();
    while (const auto reply = client.receive<wire::Message>()) {
      order.push_back(reply->id);
      EXPECT_TRUE(reply->id == waiters || reply->value == value);
    }
  }
  EXPECT_EQ(order.front(), waiters) << "the action that served the set has also sent the value";
  EXPECT_EQ(std::set(order.begin(), order.end()).size(), waiters + 1);
}

TEST_P(EveryStore, AForkedChildNeitherUsesNorHarmsIt) {
  one->set("key", "before", ample);
  Process([&] {
    expect_error<Error>("forked", [&] { one->set("key", "child", ample); });
    one.reset();
    other.reset();
  }).join();
  EXPECT_EQ(one->get("key", ample), "before");
  EXPECT_EQ(other->add("n", 1, ample), 1);
}

Process server_process(const ReservedPort& port) {
  return Process([&] {
    const auto store = tcp_store({.port = port.number, .serve = true});
    pause();
  });
}

TEST(TcpStore, ReportsTheDeathOfItsServer) {
  const ReservedPort port;
  Process server = server_process(port);
  const auto client = tcp_store({.port = port.number});
  auto waiting =
      std::async(std::launch::async, [&] { expect_error<PeerLost>("lost", [&] { client->get("k", ample); }); });
  server.kill();
  waiting.get();
  for (int i = 0; i < 3; ++i) expect_error<PeerLost>("lost", [&] { client->set("k", "v", ample); });
}

TEST(TcpStore, OutlastsAFrozenServer) {
  const ReservedPort port;
  Process server = server_process(port);
  const auto client = tcp_store({.port = port.number});
  client->set("early", "1", ample);
  server.stop();
  EXPECT_FALSE(client->wait("late", 1ms));
  expect_error<Timeout>("did not answer", [&] { client->set("big", std::string(max_value_bytes, 'v'), 1ms); });
  server.signal(SIGCONT);
  EXPECT_EQ(client->add("early", 1, ample), 2);
  server.kill();
}

TEST(TcpStore, AnswersBeforeItsProcessCanEnd) {
  for (int round = 0; round < 30; ++round) {
    const ReservedPort port;
    const Process server([&] {
      const auto store = tcp_store({.port = port.number, .serve = true});
      store->wait("done", ample);
      _exit(0);
    });
    EXPECT_NO_THROW(tcp_store({.port = port.number})->set("done", "", ample));
  }
}

TEST(TcpStore, RefusesBadOptions) {
  const auto server = tcp_store({.serve = true, .token = "secret"});
  const int port = port_of(*server);
  EXPECT_EQ(server->address(), "127.0.0.1:" + std::to_string(port));
  for (const char* token : {"", "secre", "secret2", "Secret"}) {
    expect_error<InvalidArgument>("token", [&] { tcp_store({.port = port, .token = token}); });
  }
  expect_error<Error>("in use", [&] { tcp_store({.port = port, .serve = true}); });
  expect_error<InvalidArgument>("port", [] { tcp_store({.port = 0}); });
  expect_error<InvalidArgument>("65536", [] { tcp_store({.port = 65536, .serve = true}); });
  const ReservedPort unused;
  expect_error<Timeout>("did not appear", [&] { tcp_store({.port = unused.number, .timeout = 10ms}); });
}

Descriptor dial(const Store& server, std::string_view bytes) {
  Descriptor socket = connect_to(control::Endpoint::resolve("127.0.0.1", port_of(server)).front());
  EXPECT_EQ(send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL), std::ssize(bytes));
  return socket;
}

std::string length_field(std::uint32_t length) { return {reinterpret_cast<const char*>(&length), sizeof length}; }

std::string encode(const std::vector<wire::Message>& messages) {
  std::string bytes;
  for (const auto& message : messages) bytes += length_field(pack(message).size()) + pack(message);
  return bytes;
}

TEST(TcpStore, DropsBadConnectionsAndCarriesOn) {
  const auto server = tcp_store({.serve = true, .token = "secret"});
  const auto client = tcp_store({.port = port_of(*server), .token = "secret"});
  const wire::Message set{.verb = wire::Verb::set, .key = "intruder"};
  const std::string too_long = length_field(wire::max_message_bytes + 1);
  const std::string long_key = encode({{.key = std::string(max_key_bytes + 1, 'k')}});
  for (const std::string& bytes : {std::string("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"), encode({set})}) {
    EXPECT_TRUE(control::await(dial(*server, bytes), POLLRDHUP, Deadline(ample)));
  }
  const control::HandshakeConfig known = StoreAddress{{}, "", "secret"}.handshake_config();
  for (const std::string& bytes :
       {too_long, long_key, length_field(1) + "?", encode({{.verb = wire::Verb::refused}, set})}) {
    const Descriptor socket = dial(*server, "");
    control::ClientHandshake call(socket.get(), known, "-1");
    auto outcome = control::ClientHandshake::Outcome::pending;
    while (outcome == control::ClientHandshake::Outcome::pending && control::await(socket, POLLIN, Deadline(ample)))
      outcome = call.advance();
    ASSERT_EQ(outcome, control::ClientHandshake::Outcome::admitted);
    call.take_tls()->send(std::as_bytes(std::span(bytes)), {});
    EXPECT_TRUE(control::await(socket, POLLRDHUP, Deadline(ample)));
  }
  std::vector<Descriptor> idle(300);
  for (auto& socket : idle) socket = dial(*server, "c");
  EXPECT_TRUE(control::await(idle.front(), POLLRDHUP, Deadline(ample)));
  EXPECT_FALSE(client->wait("intruder", 0s));
  EXPECT_EQ(tcp_store({.port = port_of(*server), .token = "secret"})->add("n", 1, ample), 1);
}

TEST(TcpStore, LeavesNoDescriptorToExecOrAfterwards) {
  const auto descriptors = [] {
    std::set<int> open;
    for (int fd = 0; fd < 256; ++fd) {
      if (fcntl(fd, F_GETFD) >= 0) open.insert(fd);
    }
    return open;
  };
  const auto before = descriptors();
  {
    const auto server = tcp_store({.serve = true});
    const auto client = tcp_store({.port = port_of(*server)});
    EXPECT_FALSE(client->wait("key", 1ms));
    for (const int fd : descriptors()) EXPECT_TRUE(before.contains(fd) || fcntl(fd, F_GETFD) == FD_CLOEXEC) << fd;
  }
  EXPECT_EQ(descriptors(), before);
}

TEST(FileStore, CountsAcrossProcesses) {
  const TemporaryFile file;
  {
    std::vector<Process> writers;
    while (writers.size() < 8) {
      writers.emplace_back([&] {
        const auto store = file_store(file.path);
        for (int i = 0; i < 50; ++i) store->add("n", 1, ample);
      });
    }
  }
  EXPECT_EQ(file_store(file.path)->get("n", ample), "400");
  EXPECT_EQ(fs::status(file.path).permissions() & (fs::perms::group_all | fs::perms::others_all), fs::perms::none);
}

TEST(FileStore, OutlivesKilledWriters) {
  const TemporaryFile file;
  const auto store = file_store(file.path);
  for (const std::string round : {"a", "b", "c", "d", "e"}) {
    Process writer([&] {
      const auto own = file_store(file.path);
      for (int i = 0; i < 40; ++i) own->set(round, std::string(1 << 18, round[0]), ample);
      pause();
    });
    ASSERT_TRUE(store->wait(round, ample));
    writer.kill();
    store->add("n", 1, ample);
    EXPECT_TRUE(file_store(file.path)->get(round, ample) == std::string(1 << 18, round[0]));
  }
  EXPECT_EQ(file_store(file.path)->get("n", ample), "5");
}

TEST(FileStore, IgnoresARecordCutAtAnyByte) {
  const TemporaryFile file;
  file_store(file.path)->set("kept", "whole", ample);
  const auto whole = fs::file_size(file.path);
  file_store(file.path)->set("torn", "a value longer than the next record", ample);
  const std::string bytes = file.read();
  for (auto size = whole; size < bytes.size(); ++size) {
    file.write(bytes.substr(0, size));
    file_store(file.path)->set("n", "1", ample);
    const auto store = file_store(file.path);
    EXPECT_FALSE(store->wait("torn", 0s));
    EXPECT_EQ(store->get("kept", ample) + store->get("n", ample), "whole1");
  }
}

TEST(FileStore, RefusesOtherFilesAndLeavesThemAlone) {
  const TemporaryFile file;
  for (const auto& [content, reason] : {std::pair("x", "something else"),
                                        {"a thesis, of which there is no copy\n", "something else"},
                                        {"colligo store 2\n", "another version"},
                                        {"colligo store 1\nnot a record at all", "damaged"}}) {
    file.write(content);
    expect_error<InvalidArgument>(reason, [&] { file_store(file.path)->set("key", "value", ample); });
    EXPECT_EQ(file.read(), content);
  }
  expect_error<InvalidArgument>("directory", [] { file_store(testing::TempDir()); });
  expect_error<InvalidArgument>("regular file", [] { file_store("/dev/null"); });
}

}  // namespace
}  // namespace colligo::bootstrap
