// What a client that has been let in may send to a store's server, and the same bytes as a server's replies.
#include <poll.h>

#include "bootstrap/client.hpp"
#include "bootstrap/server.hpp"
#include "fuzz.hpp"

namespace colligo::fuzz {
namespace {

namespace wire = bootstrap::wire;

/// Random bytes seldom make several requests in a row, so these are built from a byte for each field.
std::string requests_from(std::string_view input) {
  std::string bytes;
  while (!input.empty()) {
    wire::Message request{take_byte(input), static_cast<wire::Verb>(take_byte(input) % 9)};
    request.number = static_cast<std::int64_t>(std::uint64_t{take_byte(input)} * 0x0101010101010101);
    request.key = std::string(take_byte(input) % 3, 'k');
    const unsigned length = take_byte(input) % 24;
    request.value = input.substr(0, length);
    input.remove_prefix(request.value.size());
    const std::string packed = pack(request);
    const auto size = static_cast<std::uint32_t>(packed.size());
    bytes.append(reinterpret_cast<const char*>(&size), sizeof size).append(packed);
  }
  return bytes;
}

void serve(std::string_view bytes) {
  Pair pair;
  pair.say_last(bytes);
  const bootstrap::Server server({{}, control::Socket(std::move(pair.near)), {}});
  control::FramedSocket far(control::Socket(std::move(pair.far)), wire::max_message_bytes);
  const std::size_t shortest_request = sizeof(std::uint32_t) + pack(wire::Message()).size();
  std::size_t replies = 0;
  for (pollfd ready{far.socket().get(), POLLIN, 0}; !far.error(); poll(&ready, 1, -1)) {
    while (const auto reply = far.receive<wire::Message>()) {
      require(reply->verb >= wire::Verb::done && reply->verb <= wire::Verb::refused, "a server only replies");
      require(++replies * shortest_request <= bytes.size(), "a request gets at most one reply");
    }
  }
  require(far.error() == std::errc::connection_reset, "a server's replies are well formed");
}

void ask(std::string_view bytes) try {
  Pair pair;
  pair.say_last(bytes);
  bootstrap::Client client{control::Socket(std::move(pair.near))};
  for (std::uint32_t id = 0; id < 8; ++id) {
    const auto reply = client.ask({}, Deadline(Duration::max()));
    require(reply && reply->id == id, "a request gets its own reply");
  }
} catch (const std::system_error&) {
  // Refused.
}

}  // namespace

void check(std::string_view input) {
  const unsigned choice = take_byte(input);
  const std::string bytes = choice % 2 == 0 ? requests_from(input) : std::string(input);
  choice % 4 < 2 ? serve(bytes) : ask(bytes);
}

}  // namespace colligo::fuzz
