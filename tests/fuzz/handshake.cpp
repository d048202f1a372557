// A peer without the secret, on either side. It may begin with a recording of a real one.
#include "control/handshake.hpp"

#include "control/endpoint.hpp"
#include "fuzz.hpp"

namespace colligo::fuzz {
namespace {

using control::ClientHandshake;
using control::ServerHandshake;

const control::HandshakeConfig handshake_config{"place", "secret"};

/// A pair on loopback, since a Unix socket gets no TLS.
Pair tcp_pair() {
  static const Descriptor listener = control::Endpoint::resolve(control::loopback, 0).front().listen();
  Pair pair;
  pair.far = control::Endpoint::bound_to(listener).dial();
  control::await(listener, POLLIN, Deadline(Duration::max()));
  pair.near = Descriptor(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK));
  return pair;
}

/// All that has been sent to `socket`, whose other end is `sender`.
std::string recording(const Descriptor& sender, const Descriptor& socket) {
  shutdown(sender.get(), SHUT_WR);
  control::await(socket, POLLRDHUP, Deadline(Duration::max()));
  std::string bytes(4096, '\0');
  bytes.resize(checked(recv(socket.get(), bytes.data(), bytes.size(), 0), "record"));
  return bytes;
}

/// Advances `handshake` until it is over.
template <class Handshake>
typename Handshake::Outcome conclude(Handshake handshake) {
  auto outcome = Handshake::Outcome::pending;
  while (outcome == Handshake::Outcome::pending) outcome = handshake.advance();
  return outcome;
}

/// What a real client says first, and what a real server replies.
std::array<std::string, 2> record_openings() {
  const Pair first = tcp_pair();
  const ClientHandshake client(first.near.get(), handshake_config, "");
  const std::string hello = recording(first.near, first.far);
  const Pair second = tcp_pair();
  second.say_last(hello);
  conclude(ServerHandshake(second.near.get(), handshake_config));
  return {hello, recording(second.near, second.far)};
}

}  // namespace

void check(std::string_view input) {
  static const std::array<std::string, 2> openings = record_openings();
  const bool calling = take_byte(input) % 2 == 0;
  std::string words = openings[calling ? 1 : 0].substr(0, std::size_t{2} * take_byte(input));
  const Pair pair = tcp_pair();
  pair.say_last(words.append(input));
  if (calling) {
    const auto outcome = conclude(ClientHandshake(pair.near.get(), handshake_config, "note"));
    require(outcome != ClientHandshake::Outcome::admitted && outcome != ClientHandshake::Outcome::later,
            "no stranger is believed");
  } else {
    require(conclude(ServerHandshake(pair.near.get(), handshake_config)) == ServerHandshake::Outcome::failed,
            "no stranger is let in");
  }
}

}  // namespace colligo::fuzz
