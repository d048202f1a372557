// Orders, greetings and lines, between the launcher and an agent.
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
    // In place of the end of sound orders, so that their late fields are reached too.
    const std::string sound = cli::LaunchSpec().write();
    return read_twice<cli::LaunchSpec>(sound.substr(0, choice / 3).append(input));
  }
  if (choice % 3 == 1) return read_twice<cli::AgentHello>(std::string(input));
  Pair pair;
  pair.say_last(input);
  cli::ControlConnection line(std::move(pair.near));
  std::string heard;
  while (const auto words = line.receive()) heard += words->str() + '\n';
  require(line.loss() && input.starts_with(heard), "lines arrive whole, and then their end");
}

}  // namespace colligo::fuzz
