#include "control/framed_socket.hpp"

#include <gtest/gtest.h>
#include <sys/socket.h>

#include <array>
#include <random>

namespace colligo::control {
namespace {

using namespace std::string_literals;

struct FramedPair {
  explicit FramedPair(std::size_t max_length) {
    std::array<int, 2> ends{};
    checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), "open a socket");
    near = {Socket(Descriptor(ends[0])), max_length};
    far = {Socket(Descriptor(ends[1])), max_length};
  }

  void send_raw(std::string_view bytes) const {
    ASSERT_EQ(send(far.socket().get(), bytes.data(), bytes.size(), 0), std::ssize(bytes));
  }

  FramedSocket near, far;
};

TEST(FramedSocket, DeliversMessagesOfAnyLengthWholeAndInOrder) {
  constexpr std::size_t longest = 1 << 20;
  FramedPair pair(longest);
  std::mt19937 random(1);
  std::vector<std::string> sent{"", std::string(longest, 'x')};
  while (sent.size() < 100) {
    std::string& message = sent.emplace_back(random() % (1U << random() % 17), '\0');
    std::ranges::generate(message, [&] { return static_cast<char>(random()); });
  }
  for (const std::string& message : sent) pair.far.send(message);
  EXPECT_TRUE(pair.far.sending());
  std::vector<std::string> received;
  for (bool flushed = false; !flushed;) {
    flushed = pair.far.flush();
    while (const auto message = pair.near.receive()) received.emplace_back(*message);
  }
  EXPECT_TRUE(received == sent);
}

TEST(FramedSocket, AStreamThatEndsAnywhereGivesItsWholeMessagesAndThenTheEnd) {
  const std::string stream = "\2\0\0\0ab\3\0\0\0xyz"s;
  for (std::size_t length = 0; length <= stream.size(); ++length) {
    FramedPair pair(3);
    pair.send_raw(stream.substr(0, length));
    pair.far = {};
    pair.near.send("to nobody");
    EXPECT_FALSE(pair.near.sending());
    std::string received;
    while (const auto message = pair.near.receive()) received += *message;
    EXPECT_EQ(received, length < 6 ? "" : length < stream.size() ? "ab" : "abxyz");
    EXPECT_EQ(pair.near.error(), std::errc::connection_reset);
  }
}

TEST(FramedSocket, EndsAtAMessageThatIsTooLongOrMalformed) {
  for (const std::string& bad : {"\4\0\0\0"s, "\xff\xff\xff\xff"s, "\1\0\0\0\x80"s}) {
    FramedPair pair(3);
    pair.far.send(pack(7));
    pair.send_raw(bad);
    pair.far.send(pack(8));
    EXPECT_EQ(pair.near.receive<int>(), 7);
    for (int again = 0; again < 2; ++again) EXPECT_EQ(pair.near.receive<int>(), std::nullopt);
    EXPECT_EQ(pair.near.error(), std::errc::bad_message);
  }
}

TEST(Serialize, WritesMapsPairsAndArraysAsTheirElements) {
  using Value = std::pair<std::map<std::string, int>, std::array<int, 2>>;
  const Value value{{{"a", -1}, {"bc", 64}}, {3, 0}};
  const std::string bytes = "\4\2a\1\4bc\x80\1\6\0"s;
  EXPECT_EQ(pack(value), bytes);
  EXPECT_EQ(unpack<Value>(bytes), value);
  for (std::size_t length = 0; length < bytes.size(); ++length) EXPECT_FALSE(unpack<Value>(bytes.substr(0, length)));
}

}  // namespace
}  // namespace colligo::control
