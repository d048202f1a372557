#include "control/handshake.hpp"

#include <sys/resource.h>

#include <colligo/store.hpp>

#include "bootstrap/support.hpp"
#include "util/event_fd.hpp"

namespace colligo::bootstrap {
namespace {

using Outcome = control::ClientHandshake::Outcome;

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

using ServerOutcome = control::ServerHandshake::Outcome;

/// Passes on what has arrived at `from`, and appends it to `record`.
void relay(const Descriptor& from, const Descriptor& to, std::string& record) {
  std::string bytes(4096, '\0');
  bytes.resize(std::max<ssize_t>(recv(from.get(), bytes.data(), bytes.size(), 0), 0));
  send(to.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  record += bytes;
}

/// A handshake through someone who passes on its bytes, and records them.
struct Relayed {
  Relayed(const control::HandshakeConfig& caller, const control::HandshakeConfig& listener) {
    const Wire left;
    const Wire right;
    control::ClientHandshake client(left.near.get(), caller, "rank 3");
    control::ServerHandshake server(right.far.get(), listener);
    ServerOutcome verdict = ServerOutcome::pending;
    for (const Deadline deadline(ample); outcome == Outcome::pending && !deadline.passed();
         outcome = client.advance()) {
      sleep_on({}, 100us);
      relay(left.far, right.near, from_client);
      if (verdict == ServerOutcome::pending && (verdict = server.advance()) == ServerOutcome::proved && server.admit())
        note = server.note();
      relay(right.near, left.far, from_server);
    }
  }

  std::string from_client, from_server;
  Outcome outcome = Outcome::pending;
  std::string note;  ///< Empty unless the listener has let the caller in.
};

const control::HandshakeConfig handshake_config{"place", "the job's secret"};

/// How one side's handshake ends if the other sends `bytes`, and no more.
template <class Handshake, class... Note>
typename Handshake::Outcome outcome_after(const std::string& bytes, Note... note) {
  const Wire wire;
  Handshake handshake(wire.near.get(), handshake_config, note...);
  send(wire.far.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  shutdown(wire.far.get(), SHUT_WR);
  auto outcome = Handshake::Outcome::pending;
  while (outcome == Handshake::Outcome::pending && control::await(wire.near, POLLIN, Deadline(ample)))
    outcome = handshake.advance();
  return outcome;
}

TEST(Handshake, AdmitsWithoutShowingTheSecretOrTheNote) {
  for (const char* secret : {"the job's secret", ""}) {
    const Relayed relayed({"place", secret}, {"place", secret});
    EXPECT_EQ(relayed.outcome, Outcome::admitted);
    EXPECT_EQ(relayed.note, "rank 3");
    for (const char* text : {"secret", "rank 3"})
      EXPECT_THAT(relayed.from_client + relayed.from_server, testing::Not(testing::HasSubstr(text)));
  }
}

TEST(Handshake, SaysWhatDiffers) {
  EXPECT_EQ(Relayed({"place", "a guess"}, handshake_config).outcome, Outcome::refused);
  EXPECT_EQ(Relayed({"another", handshake_config.secret}, handshake_config).outcome, Outcome::elsewhere);
  EXPECT_EQ(outcome_after<control::ClientHandshake>("SSH-2.0\r\n", ""), Outcome::foreign);
  EXPECT_EQ(outcome_after<control::ClientHandshake>("colligo2", ""), Outcome::other_version);
}

TEST(Handshake, GivesAClientWithoutTheSecretOnlyAnAlert) {
  constexpr std::size_t greeting = 16, alert = 7;
  EXPECT_EQ(Relayed({"place", "a guess"}, handshake_config).from_server.size(), greeting + alert);
}

TEST(Handshake, TakesNothingThatWasRecorded) {
  const Relayed earlier(handshake_config, handshake_config);
  EXPECT_EQ(outcome_after<control::ServerHandshake>(earlier.from_client), ServerOutcome::failed);
  EXPECT_EQ(outcome_after<control::ClientHandshake>(earlier.from_server, ""), Outcome::impostor);
}

TEST(Handshake, CannotBePassedOnFromAnotherPortIfItIsBound) {
  for (const auto binding :
       {control::HandshakeConfig::Binding::port, control::HandshakeConfig::Binding::address_and_port}) {
    const control::HandshakeConfig bound{handshake_config.place, handshake_config.secret, binding};
    EXPECT_EQ(Relayed(bound, bound).outcome, Outcome::refused);
  }
}

TEST(Handshake, OnAUnixSocketComparesTheSecretsWithoutTls) {
  for (const std::string& secret : {handshake_config.secret, std::string("a guess")}) {
    std::array<int, 2> ends{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
    const Descriptor near(ends[0]), far(ends[1]);
    const control::HandshakeConfig caller{handshake_config.place, secret};
    control::ClientHandshake client(near.get(), caller, "rank 3");
    control::ServerHandshake server(far.get(), handshake_config);
    EXPECT_EQ(client.advance(), Outcome::pending);
    if (server.advance() == ServerOutcome::proved && server.admit()) {
      EXPECT_EQ(server.note(), "rank 3");
    }
    EXPECT_EQ(client.advance(), secret == handshake_config.secret ? Outcome::admitted : Outcome::refused);
    EXPECT_EQ(client.take_tls(), nullptr);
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
