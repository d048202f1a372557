// The connector against the acceptor, and the codes of its failures. All on loopback.
#include "control/connector.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <mutex>
#include <thread>

#include "bootstrap/support.hpp"
#include "control/auth_acceptor.hpp"
#include "control/connection_manager.hpp"
#include "control/silent_port.hpp"
#include "fault/heartbeat.hpp"

namespace colligo::control {
namespace {

using namespace std::chrono_literals;
using bootstrap::ample;
using bootstrap::ReservedPort;
using Outcome = ClientHandshake::Outcome;

class Connecting : public testing::Test {
 protected:
  Endpoint serve(const HandshakeConfig& handshake_config, bool expected = true) {
    Socket listener(on_loopback(0).listen());
    const Endpoint endpoint = Endpoint::bound_to(listener);
    const auto keep = [this](Socket, const std::string& note) { admitted.push_back(note); };
    acceptors.emplace_back(strand, std::move(listener),
                           AuthAcceptor::Options{handshake_config, keep, [=](const auto&) { return expected; }});
    return endpoint;
  }

  Connector& connect(const std::vector<Endpoint>& endpoints, Duration head_start, Duration limit = ample) {
    connector.emplace(strand, Connector::Options{.handshake_config = ours,
                                                 .note = "me",
                                                 .head_start = head_start,
                                                 .connect_limit = limit,
                                                 .retry = [](const auto&) { return std::nullopt; }});
    for (const Endpoint& endpoint : endpoints) connector->add(endpoint);
    EXPECT_TRUE(strand.wait(Deadline(ample), [&] { return connector->done(); }));
    return *connector;
  }

  const HandshakeConfig ours{"place", "secret"};
  Strand strand;
  std::lock_guard<Strand> lock{strand};
  std::vector<std::string> admitted;
  std::list<AuthAcceptor> acceptors;
  std::optional<Connector> connector;
};

TEST_F(Connecting, GivesEachAddressItsOwnCode) {
  const ReservedPort closed;
  const Connector& result = connect({on_loopback(closed.number), serve({"place", "another secret"}),
                                     serve({"another place", "secret"}), serve(ours, false)},
                                    ample);
  std::vector<std::error_code> errors;
  for (const Connector::Route& route : result.routes()) errors.push_back(route.error);
  EXPECT_THAT(errors, testing::ElementsAre(std::make_error_code(std::errc::connection_refused), Outcome::refused,
                                           Outcome::elsewhere, Outcome::later));
  EXPECT_EQ(result.connected(), nullptr);
  EXPECT_TRUE(admitted.empty());
}

TEST_F(Connecting, TimesOutWhereNothingAnswers) {
  const SilentPort silent;
  EXPECT_EQ(connect({on_loopback(silent.number)}, ample, 20ms).routes().front().error, std::errc::timed_out);
}

TEST_F(Connecting, IsNotHeldUpByAddressesThatStaySilent) {
  const SilentPort silent;
  const Descriptor mute = on_loopback(0).listen();
  const Endpoint right = serve(ours);
  const Connector& result = connect({on_loopback(silent.number), Endpoint::bound_to(mute), right}, 1ms);
  ASSERT_NE(result.connected(), nullptr);
  EXPECT_EQ(result.connected()->endpoint, right);
  for (const Connector::Route& route : result.routes()) EXPECT_EQ(!!route.socket, &route == result.connected());
}

TEST_F(Connecting, IsAdmittedOnceThoughEveryAddressWorks) {
  const std::vector endpoints{serve(ours), serve(ours), serve(ours), serve(ours)};
  constexpr std::size_t rounds = 50;
  for (std::size_t round = 0; round < rounds; ++round) ASSERT_NE(connect(endpoints, 1us).connected(), nullptr);
  strand.wait(Deadline(20ms), [] { return false; });
  EXPECT_EQ(admitted, std::vector<std::string>(rounds, "me"));
}

TEST_F(Connecting, SpendsNoKeyExchangeOnAClientThatHasGone) {
  const Descriptor socket = bootstrap::connect_to(serve(ours));
  const ClientHandshake handshake(socket.get(), ours, "me");
  shutdown(socket.get(), SHUT_WR);
  for (tcp_info info{}; info.tcpi_state != TCP_FIN_WAIT2; std::this_thread::sleep_for(1ms)) {
    socklen_t length = sizeof info;
    getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &length);
  }
  while (!await(socket, POLLRDHUP, Deadline({}))) strand.wait(Deadline(1ms), [] { return false; });
  std::array<char, 1000> reply{};
  EXPECT_EQ(recv(socket.get(), reply.data(), reply.size(), 0), 16);  // The greeting alone.
}

TEST(ConnectionManager, AFailedDialCarriesTheCodeOfSilenceIfAnyAddressWasSilent) {
  const SilentPort silent;
  const auto error_of = [&](const std::vector<std::string>& addresses) {
    ConnectionManager connections({0, "job", "secret", 1s});
    connections.set_peer_addresses({{}, {1, silent.number, addresses}});
    const auto accept_queue = connections.open(5);
    connections.dial(1, 5, accept_queue, false);
    pollfd arrived{accept_queue->descriptor(), POLLIN, 0};
    sleep_on({&arrived, 1}, ample);
    return accept_queue->take().at(0).error;
  };
  EXPECT_EQ(error_of({"127.0.0.2"}), std::errc::connection_refused);
  EXPECT_EQ(error_of({"127.0.0.2", loopback, "127.0.0.3"}), std::errc::timed_out);
}

TEST(Heartbeat, ALossCarriesTheCodeOfTheFailedConnect) {
  const SilentPort silent;
  const ReservedPort closed;
  const auto connections = std::make_shared<ConnectionManager>(ConnectionManager::Setup{0, "job", "secret", 1s});
  connections->set_peer_addresses({{}, {1, silent.number, {loopback}}, {2, closed.number, {loopback}}});
  fault::Heartbeat heartbeat(connections, 0, {0, 1, 2});
  heartbeat.await_links(ample);
  const auto losses = heartbeat.with([](const fault::FailureDetector& detector) { return detector.losses(); });
  EXPECT_EQ(losses.at(1).error, std::errc::timed_out);
  EXPECT_EQ(losses.at(2).error, std::errc::connection_refused);
}

}  // namespace
}  // namespace colligo::control
