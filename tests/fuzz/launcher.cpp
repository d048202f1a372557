// Launch specs, hellos and control messages, between the launcher and an agent.
#include "fuzz.hpp"
#include "run/protocol.hpp"

namespace colligo::fuzz {
namespace {

template <class Message>
void read_twice(const std::string& text) {
  const std::string written = Message::read(text).write();
  require(written.size() < 100 * (text.size() + 100), "a message takes memory in proportion to its length");
  require(Message::read(written).write() == written, "what was written reads back");
}

}  // namespace

void check(std::string_view input) {
  const unsigned choice = take_byte(input);
  if (choice % 3 == 0) {
    // In place of the end of a valid spec, so that its late fields are reached too.
    auto [written_by, spec] = unpack<std::pair<std::string, std::string>>(cli::LaunchSpec().write()).value();
    return read_twice<cli::LaunchSpec>(pack(std::pair(written_by, spec.substr(0, choice / 3).append(input))));
  }
  if (choice % 3 == 1) return read_twice<cli::AgentHello>(std::string(input));
  Pair pair;
  pair.say_last(input);
  cli::ControlConnection connection{control::Socket(std::move(pair.near))};
  std::size_t received = 0;
  while (const auto message = connection.receive()) received += sizeof(std::uint32_t) + pack(*message).size();
  require(connection.loss() && received <= input.size(), "messages arrive whole, and then their end");
}

}  // namespace colligo::fuzz
