// A peer without the secret, on either side. It may begin as the real one would.
#include "control/handshake.hpp"

#include "fuzz.hpp"

namespace colligo::fuzz {

void check(std::string_view input) {
  using control::ClientHandshake;
  using control::ServerHandshake;
  const control::HandshakeConfig handshake_config{"place", "secret"};
  const unsigned choice = take_byte(input);
  const bool calling = choice % 2 == 0;

  const Pair model;
  calling ? void(ServerHandshake(model.near.get(), handshake_config))
          : void(ClientHandshake(model.near.get(), handshake_config, ""));
  std::string words(choice / 2, '\0');
  words.resize(std::max<ssize_t>(recv(model.far.get(), words.data(), words.size(), 0), 0));

  const Pair pair;
  pair.say_last(words.append(input));
  if (calling) {
    ClientHandshake call(pair.near.get(), handshake_config, "note");
    auto outcome = ClientHandshake::Outcome::pending;
    while (outcome == ClientHandshake::Outcome::pending) outcome = call.advance();
    require(outcome != ClientHandshake::Outcome::admitted && outcome != ClientHandshake::Outcome::later,
            "no stranger is believed");
  } else {
    ServerHandshake handshake(pair.near.get(), handshake_config);
    auto outcome = ServerHandshake::Outcome::pending;
    while (outcome == ServerHandshake::Outcome::pending) outcome = handshake.advance();
    require(outcome == ServerHandshake::Outcome::failed, "no stranger is let in");
  }
}

}  // namespace colligo::fuzz
