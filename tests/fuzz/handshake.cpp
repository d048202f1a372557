// A peer without the secret, on either side. It may begin as the real one would.
#include "control/handshake.hpp"

#include "fuzz.hpp"

namespace colligo::fuzz {

void check(std::string_view input) {
  using rendezvous::Call;
  using rendezvous::Reception;
  const rendezvous::Terms terms{"place", "secret"};
  const unsigned choice = take_byte(input);
  const bool calling = choice % 2 == 0;

  const Pair model;
  calling ? void(Reception(model.near.get(), terms)) : void(Call(model.near.get(), terms, ""));
  std::string words(choice / 2, '\0');
  words.resize(std::max<ssize_t>(recv(model.far.get(), words.data(), words.size(), 0), 0));

  const Pair pair;
  pair.say_last(words.append(input));
  if (calling) {
    Call call(pair.near.get(), terms, "note");
    auto outcome = Call::Outcome::pending;
    while (outcome == Call::Outcome::pending) outcome = call.advance();
    require(outcome != Call::Outcome::admitted && outcome != Call::Outcome::later, "no stranger is believed");
  } else {
    Reception reception(pair.near.get(), terms);
    auto outcome = Reception::Outcome::pending;
    while (outcome == Reception::Outcome::pending) outcome = reception.advance();
    require(outcome == Reception::Outcome::failed, "no stranger is let in");
  }
}

}  // namespace colligo::fuzz
