#include "control/handshake.hpp"

#include <sys/resource.h>

#include <colligo/store.hpp>

#include "bootstrap/support.hpp"
#include "util/hmac.hpp"

namespace colligo::bootstrap {
namespace {

using Outcome = control::ClientHandshake::Outcome;

TEST(Hmac, GivesTheResultsOfRfc4231) {
  EXPECT_EQ(derive_token(std::string(20, '\x0b'), "Hi There"),
            "b0344c61d8db38535ca8afceaf0bf12b881dc200c9833da726e9376c2e32cff7");
  EXPECT_EQ(derive_token("Jefe", "what do ya want for nothing?"),
            "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
  EXPECT_EQ(derive_token(std::string(131, '\xaa'), "Test Using Larger Than Block-Size Key - Hash Key First"),
            "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54");
}

TEST(Hmac, AgreesWithPythonAtEveryLength) {
  std::string bytes;
  for (int value = 255; value > 55; --value) bytes += static_cast<char>(value);
  std::string all;
  for (std::size_t length = 0; length < 200; ++length)
    all += hmac(bytes.substr(0, length), bytes.substr(0, 199 - length));
  EXPECT_EQ(derive_token("", all), "0e538c2c0f6278866d9f9659030d6d64d460b7aa607fe70121bf04cf72a5c27a");
}

struct Wire {
  Descriptor listener = control::Endpoint::resolve(control::loopback, 0).front().listen();
  Descriptor near;
  Descriptor far;

  Wire() {
    near = connect_to(control::Endpoint::bound_to(listener));
    control::await(listener, POLLIN, Deadline(ample));
    far = Descriptor(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK));
  }
};

std::string take(const Descriptor& socket) {
  std::string bytes(1000, '\0');
  control::await(socket, POLLIN, Deadline(ample));
  bytes.resize(std::max<ssize_t>(recv(socket.get(), bytes.data(), bytes.size(), 0), 0));
  return bytes;
}

/// A handshake through someone who passes on its four parts, and may change them.
struct Relayed {
  using Meddler = std::function<void(std::size_t part, std::string& bytes)>;

  Relayed(
      const control::HandshakeConfig& caller, const control::HandshakeConfig& listener,
      const Meddler& meddle = [](auto, auto&) {}) {
    const Wire left;
    const Wire right;
    const auto pass = [&](const Descriptor& from, const Descriptor& to, const Descriptor& end) {
      std::string bytes = parts.emplace_back(take(from));
      meddle(parts.size() - 1, bytes);
      send(to.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
      control::await(end, POLLIN, Deadline(ample));
    };
    control::ClientHandshake call(left.near.get(), caller, "rank 3");
    control::ServerHandshake handshake(right.far.get(), listener);
    pass(left.far, right.near, right.far);
    if (handshake.advance() == control::ServerHandshake::Outcome::failed) return;
    pass(right.near, left.far, left.near);
    if ((outcome = call.advance()) != Outcome::pending) return;
    pass(left.far, right.near, right.far);
    if (handshake.advance() == control::ServerHandshake::Outcome::proved && handshake.admit()) note = handshake.note();
    pass(right.near, left.far, left.near);
    outcome = call.advance();
  }

  std::vector<std::string> parts;
  Outcome outcome = Outcome::closed;
  std::string note;  ///< Empty unless the listener has let the caller in.
};

const control::HandshakeConfig handshake_config{"place", "the job's secret"};

TEST(Handshake, AdmitsWithoutSendingTheSecret) {
  const Relayed relayed(handshake_config, handshake_config);
  EXPECT_EQ(relayed.outcome, Outcome::admitted);
  EXPECT_EQ(relayed.note, "rank 3");
  for (const std::string& part : relayed.parts) EXPECT_THAT(part, testing::Not(testing::HasSubstr("secret")));
}

TEST(Handshake, SaysWhatDiffers) {
  EXPECT_EQ(Relayed({"place", "a guess"}, handshake_config).outcome, Outcome::refused);
  const Relayed astray({"another", handshake_config.secret}, handshake_config);
  EXPECT_EQ(astray.outcome, Outcome::elsewhere);
  EXPECT_EQ(astray.parts.size(), 2U);  // No proof was given.
  const auto challenged_with = [](const char* text) {
    return Relayed(handshake_config, handshake_config,
                   [&](auto part, auto& bytes) { bytes = part == 1 ? text : bytes; })
        .outcome;
  };
  EXPECT_EQ(challenged_with("SSH-2.0\r\n"), Outcome::foreign);
  EXPECT_EQ(challenged_with("colligo1"), Outcome::other_version);
}

TEST(Handshake, FailsIfAnyByteIsChanged) {
  const Relayed honest(handshake_config, handshake_config);
  for (std::size_t victim = 0; victim < honest.parts.size(); ++victim) {
    for (std::size_t at = 0; at < honest.parts[victim].size(); ++at) {
      const Relayed relayed(handshake_config, handshake_config, [&](auto part, auto& bytes) {
        if (part == victim) ++bytes[at];
      });
      EXPECT_NE(relayed.outcome, Outcome::admitted) << victim << ' ' << at;
      EXPECT_EQ(relayed.note.empty(), victim < 3) << victim << ' ' << at;
    }
  }
}

TEST(Handshake, TakesNothingThatWasRecordedOrReflected) {
  const Relayed earlier(handshake_config, handshake_config);
  EXPECT_EQ(Relayed(handshake_config, handshake_config,
                    [&](auto part, auto& bytes) { bytes = part == 2 ? earlier.parts[2] : bytes; })
                .note,
            "");
  const auto replay = [&](auto part, auto& bytes) { bytes = part % 2 == 1 ? earlier.parts[part] : bytes; };
  EXPECT_EQ(Relayed(handshake_config, handshake_config, replay).outcome, Outcome::impostor);
  std::string own_proof;
  const auto reflect = [&](auto part, auto& bytes) {
    if (part == 2) own_proof = bytes.substr(bytes.size() - hmac_bytes);
    if (part == 3) bytes.replace(1, hmac_bytes, own_proof);
  };
  EXPECT_EQ(Relayed(handshake_config, handshake_config, reflect).outcome, Outcome::impostor);
}

TEST(Handshake, CannotBePassedOnFromAnotherPortIfItIsBound) {
  for (const auto binding :
       {control::HandshakeConfig::Binding::port, control::HandshakeConfig::Binding::address_and_port}) {
    const control::HandshakeConfig bound{handshake_config.place, handshake_config.secret, binding};
    EXPECT_EQ(Relayed(bound, bound).outcome, Outcome::refused);
  }
}

#ifndef __SANITIZE_ADDRESS__  // The checks of types in that build need descriptors of their own.
TEST(TcpStore, SaysWhenItsServerHasNoDescriptors) {
  const ReservedPort port;
  Process server([&] {
    const auto store = tcp_store({.port = port.number, .serve = true});
    store->wait("full", ample);
    const rlimit few{200, 200};
    setrlimit(RLIMIT_NOFILE, &few);
    while (dup(STDERR_FILENO) >= 0) {
    }
    store->set("is full", "", ample);
    pause();
  });
  const auto early = tcp_store({.port = port.number});
  early->set("full", "", ample);
  early->wait("is full", ample);
  expect_error<Error>("ulimit -n", [&] { tcp_store({.port = port.number, .timeout = ample}); });
  EXPECT_EQ(early->add("n", 1, ample), 1);
  server.kill();
}
#endif

}  // namespace
}  // namespace colligo::bootstrap
